"""Finding a compiler and running it.

The commands that build a job, and the user's files that go into it.
"""

import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

import jax

from perfkit.cache import BUILD_ENTRY_POINT, digest_file
from perfkit.errors import BuildError

MAX_SECONDS = 600
_MAX_DIAGNOSTICS = 8000
_NO_HOST_COMPILER = "no C++ compiler is on the PATH. Install g++ or clang++, or name one in CXX"
_NO_NVCC = 'nvcc was not found. Install perfkit\'s extra "cuda", or put the CUDA toolkit on the PATH or in CUDA_HOME'
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class MissingCompilerError(BuildError):
    pass


class BuildSpec(NamedTuple):
    source: str
    name: str
    options: tuple[str, ...]
    capability: int | None  # None for C++.


class Toolchain(NamedTuple):
    host: tuple[str, ...]
    nvcc: str | None
    version: str


def find_toolchain(job: BuildSpec) -> Toolchain:
    """Raises `MissingCompilerError`."""
    nvcc = None if job.capability is None else _nvcc()
    if job.capability is not None and nvcc is None:
        raise MissingCompilerError(f"The kernel {job.name} cannot be built: {_NO_NVCC}.")
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX={os.environ['CXX']!r} is not a command: {error}.") from None
    searched = [f"{name}={os.environ[name]}" for name in _SEARCH_VARIABLES if os.environ.get(name)]
    for command in [named] if named else (["c++"], ["g++"], ["clang++"]):
        if path := shutil.which(command[0]):
            host = (os.path.abspath(path), *command[1:])
            versions = [_version(tool) for tool in (host, nvcc and (nvcc,)) if tool]
            return Toolchain(host, nvcc, "; ".join([*versions, *searched]))
    cause = f"CXX names {named[0]!r}, which is not a program. Install it, or unset CXX" if named else _NO_HOST_COMPILER
    raise MissingCompilerError(f"The kernel {job.name} cannot be built: {cause}.")


def _nvcc() -> str | None:
    """The extra's comes first, as it was installed for this."""
    wheels = found.submodule_search_locations or () if (found := importlib.util.find_spec("nvidia")) else ()
    homes = [*(f"{folder}/cu13" for folder in wheels), os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc"]
    return next((os.path.abspath(path) for path in map(shutil.which, candidates) if path), None)


def _version(command: tuple[str, ...]) -> str:
    status = os.stat(command[0])
    return " ".join([_ask_version(command, status.st_mtime_ns, status.st_size), *command[1:]])


@functools.cache
def _ask_version(command: tuple[str, ...], *identity: int) -> str:
    lines = _run([*command, "--version"], f"{command[0]} --version").splitlines()
    return next((line for line in lines if re.search(r"\d+\.\d+", line)), "".join(lines[:1]))


@functools.cache
def _system_folders(toolchain: Toolchain) -> list[str]:
    """Where the compilers keep their own headers."""
    plain = {name: value for name, value in os.environ.items() if name not in _SEARCH_VARIABLES}
    log = _outputs([*toolchain.host, "-E", "-v", "-xc++", os.devnull], "Asking for the system's headers", plain)[1]
    folders = [line.strip() for line in log.splitlines() if line.startswith(" /") and os.path.isdir(line.strip())]
    return folders + ([str(Path(toolchain.nvcc).resolve().parents[1] / "include")] if toolchain.nvcc else [])


def _run(command: Sequence[str], what: str) -> str:
    """Its standard output. Raises `BuildError`."""
    return _outputs(command, what, os.environ)[0]


def _outputs(command: Sequence[str], what: str, variables: Mapping[str, str]) -> tuple[str, str]:
    try:
        process = subprocess.Popen(
            command, env=variables, start_new_session=True, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        raise BuildError(f"{what} failed: {error}") from None
    with process:
        try:
            out, log = process.communicate(timeout=MAX_SECONDS)
        except subprocess.TimeoutExpired:
            raise BuildError(f"{what} took over {MAX_SECONDS} seconds, and was stopped.") from None
        finally:
            if process.poll() is None:  # The compiler's driver has children of its own.
                os.killpg(process.pid, signal.SIGKILL)
    said = (log or out).decode(errors="replace")
    if process.returncode:
        shown = said[:_MAX_DIAGNOSTICS] + "\n..." * (len(said) > _MAX_DIAGNOSTICS)
        raise BuildError(f"{what} failed. {Path(command[0]).name} says:\n{shown.rstrip()}")
    return os.fsdecode(out), said


# nvcc hands its arguments on through a shell of its own. So macros and folders reach it by other ways.
_PLAIN_WORD = re.compile(r"[\w+=,./:@%-]+", re.ASCII)
_MACRO = re.compile(r"-([DU])([A-Za-z_]\w*(?:\([\w, .]*\))?)(?:=(.*))?", re.ASCII)
_ARCHITECTURE = re.compile(r"--?(arch|code|gencode|gpu-architecture|gpu-code|generate-code)(=|$)")
_FOLDER = re.compile(r"(?:-I|-isystem|-iquote|-idirafter)=?(.*)")
_DEPENDENCY = re.compile(r"(?:\\[ #]|\S)+")
# Symbols are hidden, or builds with other macros would share the statics of their templates.
_LIBRARY_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=fast")
_ENTRY = """
#line 1 "perfkit"
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* {name}(XLA_FFI_CallFrame*);  // The source must define this handler.
extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler* {entry}() {{ return {name}; }}
"""


class Built(NamedTuple):
    binary: bytes
    files: dict[str, str | None]  # Digests, with None for a path where a header must not appear.
    has_handler: bool


class _Command(NamedTuple):
    source: Path
    words: list[str]
    linking: list[str]
    links: dict[str, str]  # The folders that the compiler knows by another path.


def build(job: BuildSpec, toolchain: Toolchain) -> Built:
    what = f"Building the kernel {job.name}" + f" for compute capability {job.capability}" * bool(job.capability)
    with tempfile.TemporaryDirectory(prefix="perfkit-build-") as directory:
        scratch, output = Path(directory), Path(directory, "kernel.out")
        command = (_for_host if toolchain.nvcc is None else _for_nvcc)(job, toolchain, scratch)
        read = [_unlinked(path, command.links) for path in _dependencies(_run([*command.words, "-M"], what))]
        has_handler = job.capability is None or any(_is_in(path, [jax.ffi.include_dir()]) for path in read)
        system = [directory, jax.ffi.include_dir(), *_system_folders(toolchain)]
        files = _digests(job.options, [path for path in read if not _is_in(path, system)])
        with command.source.open("a", encoding="utf-8") as source:
            source.write(_ENTRY.format(name=job.name, entry=BUILD_ENTRY_POINT) * has_handler)
        _run([*command.words, *(command.linking if has_handler else ["-cubin"]), "-o", str(output)], what)
        if not output.is_file():
            raise BuildError(f"{what} gave no binary. One of the options {list(job.options)} keeps it from that.")
        binary = output.read_bytes()
    symbol = rf"\.text\.({job.name}\0|_Z\w*?{len(job.name)}{job.name})"
    if not has_handler and not re.search(symbol.encode(), binary):
        raise BuildError(f"The source defines no __global__ function named {job.name}.")
    return Built(binary, files, has_handler)


def _write(job: BuildSpec, path: Path, macros: str = "") -> Path:
    path.write_text(f'{macros}#line 1 "{job.name}{path.suffix}"\n{job.source}\n', encoding="utf-8")
    return path


def _for_host(job: BuildSpec, toolchain: Toolchain, scratch: Path) -> _Command:
    source = _write(job, scratch / "kernel.cc")
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    words = [*toolchain.host, "-std=c++17", "-O3", native, *_LIBRARY_FLAGS, "-isystem", jax.ffi.include_dir()]
    linking = ["-shared", *["-Wl,-z,defs"] * (sys.platform == "linux")]
    return _Command(source, [*words, str(source), *job.options], linking, {})


def _for_nvcc(job: BuildSpec, toolchain: Toolchain, scratch: Path) -> _Command:
    macros, folders, rest = _split_for_nvcc(job)
    source, nvcc, host = _write(job, scratch / "kernel.cu", macros), str(toolchain.nvcc), toolchain.host
    targets = [jax.ffi.include_dir(), str(Path(nvcc).resolve().parents[1] / "lib"), *folders]
    links = {str(scratch / f"folder{number}"): target for number, target in enumerate(targets)}
    for link, target in links.items():
        os.symlink(os.path.abspath(target), link)
    ffi, libraries, *included = links
    words = [nvcc, "-isystem", ffi, *["-ccbin", host[0]] * bool(len(host) == 1 and _PLAIN_WORD.fullmatch(host[0]))]
    defaults = {"-std=c++17": "--?std", "-O3": r"-O\d|--optimize", "--fmad=true": "--?fmad"}
    for default, overridden_by in {**defaults, f"-arch=sm_{job.capability}": "-arch"}.items():
        words += [default] * (not any(re.match(overridden_by, option) for option in rest))
    linking = ["-shared", f"-L{libraries}", "-Xcompiler", ",".join(_LIBRARY_FLAGS), "-Xlinker", "-z,defs"]
    return _Command(source, [*words, *(f"-I{link}" for link in included), str(source), *rest], linking, links)


def _split_for_nvcc(job: BuildSpec) -> tuple[str, list[str], list[str]]:
    macros, folders, rest = [], [], []
    for option in _joined(job.options, ("-D", "-U", "-I")):
        if macro := _MACRO.fullmatch(option):
            kind, name, value = macro.groups("1")
            macros.append(f"#define {name} {value}\n" if kind == "D" else f"#undef {name}\n")
        elif option.startswith("-I"):
            folders.append(option[2:])
        elif _ARCHITECTURE.match(option) and not re.fullmatch(f"-arch=sm_{job.capability}[af]?", option):
            raise ValueError(
                f"The option {option!r} is refused, because the build is for compute capability {job.capability}. "
                f"Only -arch=sm_{job.capability}a and the like may refine that."
            )
        elif _PLAIN_WORD.fullmatch(option):
            rest.append(option)
        else:
            raise ValueError(
                f"The option {option!r} is refused, because nvcc would pass it to a shell. Only -D and -I may hold "
                "spaces, quotes and other such characters."
            )
    return "".join(macros), folders, rest


def _joined(options: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    """With each of `flags` and its value as one word."""
    words = iter(options)
    return (word + next(words, "") if word in flags else word for word in words)


def _dependencies(rules: str) -> list[str]:
    """From the compiler's rules for make, one for each source."""
    words = _DEPENDENCY.findall(" ".join(rule.partition(": ")[2] for rule in rules.replace("\\\n", " ").splitlines()))
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def _unlinked(path: str, links: dict[str, str]) -> str:
    return next((links[link] + path.removeprefix(link) for link in links if path.startswith(f"{link}/")), path)


def _is_in(path: str, folders: Sequence[str]) -> bool:
    return any(Path(path).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _digests(options: Sequence[str], headers: Sequence[str]) -> dict[str, str | None]:
    """Of the headers, of their namesakes in the other folders that are searched, and of files that options name."""
    given = _joined(options, ("-I", "-isystem", "-iquote", "-idirafter"))
    folders = [found[1] for option in given if (found := _FOLDER.fullmatch(option))]
    names = {
        Path(path).relative_to(folder) for path in headers for folder in folders if Path(path).is_relative_to(folder)
    }
    pieces = {piece for option in options if not _MACRO.match(option) for piece in (option, *re.split("[,=@]", option))}
    paths = {*headers, *(str(folder / name) for folder in folders for name in names), *filter(os.path.isfile, pieces)}
    return {path: digest_file(path) for path in sorted(paths)}
