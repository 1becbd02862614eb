"""A compiler for the host whose modules may call generated kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import llvmlite

from torch_disc.errors import KernelError
from torch_disc.runtime.cache.folder import Name
from torch_disc.runtime.cache.keys import SOURCE_DIGEST, make_key
from torch_disc.runtime.cache.store import Store
from torch_disc.runtime.compilers import Compiler
from torch_disc.runtime.formats.container import Container, pack, unpack
from torch_disc.runtime.kernels.processors import Processor
from torch_disc.runtime.kernels.team import RUN
from torch_disc.specs import Executable, KernelSpec, Program

_TEAM = KernelSpec(RUN, "", "")
_objects: dict[tuple[str, Processor], bytes] = {}


class KernelCompiler:
    """The kernels' object code is part of the binary, so it goes wherever an executable is stored or sent."""

    def __init__(self, compiler: Compiler, processor: Processor) -> None:
        self._compiler, self._processor = compiler, processor
        self._generator = f"{processor.name}, llvmlite {llvmlite.__version__}, source {SOURCE_DIGEST[:16]}"
        self.target = dataclasses.replace(
            compiler.target, flags=(*compiler.target.flags, ("kernels", self._generator))
        )

    def compile(self, program: Program, store: Store | None = None) -> bytes:
        """`store` keeps each kernel by itself too, for other sizes and other models."""
        if not program.kernels:
            return self._compiler.compile(program)
        objects = {spec.name: self._object(spec, store) for spec in (_TEAM, *program.kernels)}
        _load(objects)  # XLA looks for them even to compile
        return pack(Container({}, {"executable": self._compiler.compile(program), **objects}))

    def load(self, binary: bytes, program: Program) -> Executable:
        if program.kernels:
            sections = dict(unpack(binary).sections)
            binary = sections.pop("executable")
            _load(sections)
        executable = Executable.of(self._compiler.load(binary, program))
        if program.written_by_kernels and not executable.overwrites_inputs:
            raise KernelError("A kernel writes to the inputs, but this accelerator's link copies them.")
        return executable

    def _object(self, spec: KernelSpec, store: Store | None) -> bytes:
        name = Name("kernel", make_key(kernel=spec.name, generator=self._generator))
        stored = store.get(name, lambda entry: entry.section("object")) if store else None
        code = _objects[spec.name, self._processor] = (
            stored or _objects.get((spec.name, self._processor)) or _generate(spec, self._processor)
        )
        if store and not stored:
            store.put(name, Container({"kernel": spec.name, "generator": self._generator}, {"object": code}))
        return code


def _generate(spec: KernelSpec, processor: Processor) -> bytes:
    try:
        from torch_disc.runtime.kernels.generator import generate

        return generate(spec, processor)
    except Exception as error:  # the plain form can still run
        raise KernelError(f"{spec.name} could not be built: {error!r}") from error


def _load(objects: Mapping[str, bytes]) -> None:
    try:
        from torch_disc.runtime.kernels.loader import load  # LLVM takes 50 ms to start

        load(objects)
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelError(f"The kernels could not be loaded: {error!r}") from error
