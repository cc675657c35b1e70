"""Finding a C++ or CUDA compiler, and running it.

`build` runs the compiler twice in a scratch folder. The first run only lists the headers, so that a later lookup can
tell whether the build is still current. The second makes a shared library, or for a bare `__global__` function a cubin.
"""

import functools
import importlib.util
import itertools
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


class MissingCompilerError(BuildError):
    """The compiler that a build needs is not installed."""


class BuildSpec(NamedTuple):
    """What to build."""

    source: str
    name: str
    options: tuple[str, ...]
    capability: int | None  # None for C++.


class Toolchain(NamedTuple):
    """The compilers for a build."""

    host: tuple[str, ...]  # The command of the C++ compiler.
    nvcc: str | None
    version: str  # Of each compiler, with the environment variables that steer them.


class Built(NamedTuple):
    """The result of a build."""

    binary: bytes
    files: dict[str, str | None]  # Digests, with None for a path where a header must not appear.
    has_handler: bool


class _Command(NamedTuple):
    """The compiler's command line, without the arguments that say what to output."""

    source: Path
    words: list[str]
    linking: list[str]
    links: dict[str, str]  # The folders that the compiler knows by another path.


def build(spec: BuildSpec, toolchain: Toolchain) -> Built:
    """Compile `spec`, and note the user's files that went into it. Raises `BuildError`."""
    what = f"Building the kernel {spec.name}"
    if spec.capability:
        what += f" for compute capability {spec.capability}"
    with tempfile.TemporaryDirectory(prefix="perfkit-build-") as directory:
        scratch = Path(directory)
        output = scratch / "kernel.out"
        if toolchain.nvcc is None:
            command = _host_command(spec, toolchain, scratch)
        else:
            command = _nvcc_command(spec, toolchain, scratch)
        rules = _run([*command.words, "-M"], what)
        read = [_unlinked(path, command.links) for path in _dependencies(rules)]
        has_handler = spec.capability is None or any(_is_in(path, [jax.ffi.include_dir()]) for path in read)
        system = [directory, jax.ffi.include_dir(), *_system_folders(toolchain)]
        files = _digests(spec.options, [path for path in read if not _is_in(path, system)])
        output_flags = ["-cubin"]
        if has_handler:
            output_flags = command.linking
            with command.source.open("a", encoding="utf-8") as source:
                source.write(_ENTRY.format(name=spec.name, entry=BUILD_ENTRY_POINT))
        _run([*command.words, *output_flags, "-o", str(output)], what)
        if not output.is_file():
            raise BuildError(f"{what} gave no binary. One of the options {list(spec.options)} keeps it from that.")
        binary = output.read_bytes()
    symbol = rf"\.text\.({spec.name}\0|_Z\w*?{len(spec.name)}{spec.name})"
    if not has_handler and not re.search(symbol.encode(), binary):
        raise BuildError(f"The source defines no __global__ function named {spec.name}.")
    return Built(binary, files, has_handler)


def find_toolchain(spec: BuildSpec) -> Toolchain:
    """The compilers for `spec`. Raises `MissingCompilerError`."""
    nvcc = None
    if spec.capability is not None:
        nvcc = _nvcc()
        if nvcc is None:
            raise MissingCompilerError(f"The kernel {spec.name} cannot be built: {_NO_NVCC}.")
    host = _host_compiler(spec)
    version = [_version(host)]
    if nvcc is not None:
        version.append(_version((nvcc,)))
    version += [f"{name}={os.environ[name]}" for name in _SEARCH_VARIABLES if os.environ.get(name)]
    return Toolchain(host, nvcc, "; ".join(version))


def _host_compiler(spec: BuildSpec) -> tuple[str, ...]:
    """The command in `CXX`, or else the first C++ compiler on the `PATH`."""
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX={os.environ['CXX']!r} is not a command: {error}.") from None
    if named:
        commands = [named]
        cause = f"CXX names {named[0]!r}, which is not a program. Install it, or unset CXX"
    else:
        commands = [["c++"], ["g++"], ["clang++"]]
        cause = _NO_HOST_COMPILER
    for program, *arguments in commands:
        path = shutil.which(program)
        if path:
            return (os.path.abspath(path), *arguments)
    raise MissingCompilerError(f"The kernel {spec.name} cannot be built: {cause}.")


def _nvcc() -> str | None:
    """The path of nvcc, or None. That of the extra `cuda` comes first, as it was installed for this."""
    homes = []
    wheels = importlib.util.find_spec("nvidia")
    if wheels is not None and wheels.submodule_search_locations:
        homes += [f"{folder}/cu13" for folder in wheels.submodule_search_locations]
    homes += [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    for candidate in [*(f"{home}/bin/nvcc" for home in homes), "nvcc"]:
        path = shutil.which(candidate)
        if path:
            return os.path.abspath(path)
    return None


def _version(command: tuple[str, ...]) -> str:
    status = os.stat(command[0])
    return " ".join([_ask_version(command, status.st_mtime_ns, status.st_size), *command[1:]])


@functools.cache
def _ask_version(command: tuple[str, ...], *identity: int) -> str:
    """The compiler's version. `identity` only keys the cache, so that a replaced compiler is asked again."""
    lines = _run([*command, "--version"], f"{command[0]} --version").splitlines()
    return next((line for line in lines if re.search(r"\d+\.\d+", line)), "".join(lines[:1]))


@functools.cache
def _system_folders(toolchain: Toolchain) -> list[str]:
    """Where the compilers keep their own headers."""
    plain = {name: value for name, value in os.environ.items() if name not in _SEARCH_VARIABLES}
    _, log = _outputs([*toolchain.host, "-E", "-v", "-xc++", os.devnull], "Asking for the system's headers", plain)
    folders = [line.strip() for line in log.splitlines() if line.startswith(" /") and os.path.isdir(line.strip())]
    if toolchain.nvcc:
        folders.append(str(Path(toolchain.nvcc).resolve().parents[1] / "include"))
    return folders


def _run(command: Sequence[str], what: str) -> str:
    """Run a command, and return its standard output. Raises `BuildError`, which starts with `what`."""
    return _outputs(command, what, os.environ)[0]


def _outputs(command: Sequence[str], what: str, variables: Mapping[str, str]) -> tuple[str, str]:
    """Run a command with these environment variables, and return its standard output and its diagnostics."""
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
    diagnostics = (log or out).decode(errors="replace")
    if process.returncode:
        shown = diagnostics[:_MAX_DIAGNOSTICS]
        if len(diagnostics) > _MAX_DIAGNOSTICS:
            shown += "\n..."
        raise BuildError(f"{what} failed. {Path(command[0]).name} says:\n{shown.rstrip()}")
    return os.fsdecode(out), diagnostics


# nvcc hands its arguments on through a shell of its own. So macros and folders reach it by other ways.
# Symbols are hidden, or builds with other macros would share the statics of their templates.


def _write_source(spec: BuildSpec, path: Path, macros: str = "") -> Path:
    path.write_text(f'{macros}#line 1 "{spec.name}{path.suffix}"\n{spec.source}\n', encoding="utf-8")
    return path


def _host_command(spec: BuildSpec, toolchain: Toolchain, scratch: Path) -> _Command:
    source = _write_source(spec, scratch / "kernel.cc")
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    words = [*toolchain.host, "-std=c++17", "-O3", native, *_LIBRARY_FLAGS, "-isystem", jax.ffi.include_dir()]
    linking = ["-shared"]
    if sys.platform == "linux":
        linking.append("-Wl,-z,defs")  # An undefined symbol then fails the build, and not the load.
    return _Command(source, [*words, str(source), *spec.options], linking, {})


def _nvcc_command(spec: BuildSpec, toolchain: Toolchain, scratch: Path) -> _Command:
    macros, folders, rest = _split_for_nvcc(spec)
    source = _write_source(spec, scratch / "kernel.cu", macros)
    nvcc = str(toolchain.nvcc)
    host = toolchain.host
    targets = [jax.ffi.include_dir(), str(Path(nvcc).resolve().parents[1] / "lib"), *folders]
    links = {str(scratch / f"folder{number}"): target for number, target in enumerate(targets)}
    for link, target in links.items():
        os.symlink(os.path.abspath(target), link)
    ffi, libraries, *included = links
    words = [nvcc, "-isystem", ffi]
    if len(host) == 1 and _PLAIN_WORD.fullmatch(host[0]):
        words += ["-ccbin", host[0]]
    defaults = {"-std=c++17": "--?std", "-O3": r"-O\d|--optimize", "--fmad=true": "--?fmad"}
    for default, overridden_by in {**defaults, f"-arch=sm_{spec.capability}": "-arch"}.items():
        if not any(re.match(overridden_by, option) for option in rest):
            words.append(default)
    linking = ["-shared", f"-L{libraries}", "-Xcompiler", ",".join(_LIBRARY_FLAGS), "-Xlinker", "-z,defs"]
    return _Command(source, [*words, *(f"-I{link}" for link in included), str(source), *rest], linking, links)


def _split_for_nvcc(spec: BuildSpec) -> tuple[str, list[str], list[str]]:
    """The options as source text that defines their macros, as include folders, and the rest."""
    macros = []
    folders = []
    rest = []
    for option in _joined(spec.options, ("-D", "-U", "-I")):
        macro = _MACRO.fullmatch(option)
        if macro:
            kind, name, value = macro.groups(default="1")
            if kind == "D":
                macros.append(f"#define {name} {value}\n")
            else:
                macros.append(f"#undef {name}\n")
        elif option.startswith("-I"):
            folders.append(option[2:])
        elif _ARCHITECTURE.match(option) and not re.fullmatch(f"-arch=sm_{spec.capability}[af]?", option):
            raise ValueError(
                f"The option {option!r} is refused, because the build is for compute capability {spec.capability}. "
                f"Only -arch=sm_{spec.capability}a and the like may refine that."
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
    """`options`, with each of `flags` and its value as one word."""
    words = iter(options)
    for word in words:
        if word in flags:
            word += next(words, "")
        yield word


def _dependencies(rules: str) -> list[str]:
    """The paths in the compiler's rules for make, which has one rule for each source."""
    lines = rules.replace("\\\n", " ").splitlines()
    words = _DEPENDENCY.findall(" ".join(line.partition(": ")[2] for line in lines))
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def _unlinked(path: str, links: dict[str, str]) -> str:
    """`path` under its folder's own name, if the compiler reached it through one of `links`."""
    for link, folder in links.items():
        if path.startswith(f"{link}/"):
            return folder + path.removeprefix(link)
    return path


def _is_in(path: str, folders: Sequence[str]) -> bool:
    return any(Path(path).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _digests(options: Sequence[str], headers: Sequence[str]) -> dict[str, str | None]:
    """The digests of the headers, and of the files that options name.

    A header's name in every other include folder counts too, since a new file there might take its place.
    """
    folders = []
    for option in _joined(options, ("-I", "-isystem", "-iquote", "-idirafter")):
        match = _FOLDER.fullmatch(option)
        if match:
            folders.append(match[1])
    paths = set(headers)
    for header, folder in itertools.product(map(Path, headers), folders):
        if header.is_relative_to(folder):
            paths.update(str(other / header.relative_to(folder)) for other in folders)
    for option in options:
        if not _MACRO.match(option):
            paths.update(filter(os.path.isfile, (option, *re.split("[,=@]", option))))
    return {path: digest_file(path) for path in sorted(paths)}
