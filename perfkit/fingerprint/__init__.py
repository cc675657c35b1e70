"""The code and values that a trace depends on, so that a later process can tell whether it may skip the trace.

Start with `_fingerprint`. `_watch` tells it what runs, and `_guards` is its stored form. `_digests`, `_data`,
`_access` and `_members` look into values, and `_bytecode` into code. `_origins` tells the user's code from a
library's. `_libraries` and `_patches` notice changes to libraries. `_determinism` and `_flow` find traces that
differ between processes by themselves.
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.fingerprint._access import attributes_of, cell_contents, original_of, standing_in, type_name
    from perfkit.fingerprint._bytecode import Read, bytecode_digest, summarize_bytecode
    from perfkit.fingerprint._data import hash_array, why_unreadable
    from perfkit.fingerprint._digests import Digest, Digester, captured_by, is_plain_instance
    from perfkit.fingerprint._fingerprint import Fingerprint, starting_point
    from perfkit.fingerprint._guards import Guards
    from perfkit.fingerprint._origins import CodeOrigin, is_installed, origin_of_code, origin_of_module, package_of
    from perfkit.fingerprint._watch import unwatched, watching

__getattr__, __dir__ = lazy_exports(globals())
