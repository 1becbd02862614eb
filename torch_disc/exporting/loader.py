"""Runs an exported model."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_disc import events
from torch_disc.errors import CompileError, ConfigurationError, DiscError
from torch_disc.exporting import manifest, programs, signature, trees
from torch_disc.runtime import cache, forking
from torch_disc.runtime.accelerators import Accelerator, accelerator_for
from torch_disc.runtime.compilers import Compiler
from torch_disc.runtime.dispatch import Launcher, Layout, dense_strides
from torch_disc.runtime.formats.archive import StrPath
from torch_disc.runtime.formats.encoding import to_json
from torch_disc.specs import Executable, Program

log = logging.getLogger(__name__)

MAX_LOADED_SHAPES = 32


def load(path: StrPath, *, executables: bool = True, device: str | torch.device | None = None) -> LoadedModel:
    """Read a file that `torch_disc.export` wrote, and return a callable that runs its model.

    The file's executables are machine code. With `executables=False` they are ignored, and the model
    is compiled from its StableHLO. `device` defaults to the kind that the model was exported on.
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigurationError(f"load takes the path of a file, and was given a {type(path).__name__}.")
    if not isinstance(executables, bool):
        raise ConfigurationError(f"executables is {executables!r}. Set it to True or False.")
    contents = manifest.read(path)
    wanted = contents.manifest.device if device is None else device
    try:
        place = torch.empty(0, device=wanted).device  # with its index
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ConfigurationError(f"Cannot load on {wanted!r}: {error}. Pass another `device`.") from error
    if (accelerator := accelerator_for(place)) is None:
        raise ConfigurationError(f"Cannot load on {place}, which has no accelerator. Pass another `device`.")
    return LoadedModel(os.path.basename(path), contents, accelerator, place, executables)


@dataclass(frozen=True)
class _Specialized:
    symbols: Mapping[str, int]
    launcher: Launcher
    layouts: Sequence[Layout]
    inputs: Sequence[Any]  # None where each call brings its own


class LoadedModel:
    """Called as the exported module was. It is safe from several threads, and tracks no gradients."""

    def __init__(
        self,
        name: str,
        contents: manifest.Contents,
        accelerator: Accelerator,
        device: torch.device,
        executables: bool,
    ) -> None:
        self._name, self._accelerator, self._device = name, accelerator, device
        self._manifest, self._module = contents.manifest, contents.module
        with torch.inference_mode(False):
            self._weights = {block: weight.to(device) for block, weight in contents.weights.items()}
        stored = zip(self._manifest.executables, contents.binaries, strict=True)
        self._binaries = [(entry.target, binary) for entry, binary in stored if executables]

        inputs, outputs = self._manifest.inputs, self._manifest.outputs
        self._arguments = {i: entry.index for i, entry in enumerate(inputs) if entry.role == "argument"}
        self._seeds = [(i, entry) for i, entry in enumerate(inputs) if entry.role == "seed"]
        self._updates = {entry.updates: i for i, entry in enumerate(outputs) if entry.updates is not None}
        self._assemble = trees.assembler(self._manifest.result)

        self._shapes: collections.OrderedDict[Hashable, _Specialized] = collections.OrderedDict()
        self._shapes_lock = threading.Lock()
        self._state_lock = threading.Lock() if self._updates else contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"<model {self._name}({', '.join(self._manifest.arguments)}) on {self._device}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if forking.inherited:
            raise DiscError("Compiled code cannot run in a forked process. Use the 'spawn' start method.")
        leaves = signature.bind(self._manifest, args, kwargs)
        specialized = self._specialized(leaves)
        inputs = list(specialized.inputs)
        for position, index in self._arguments.items():
            inputs[position] = leaves[index].value
        for position, entry in self._seeds:
            size = entry.sizes({})
            inputs[position] = torch.randint(-(2**31), 2**31, size, dtype=entry.dtype, device=self._device)
        if self._updates:
            self._refuse_aliases(inputs)
        with self._state_lock:
            outputs = specialized.launcher(inputs, (), specialized.layouts)
            for position, index in self._updates.items():
                inputs[position].detach().copy_(outputs[index])
        return self._assemble(outputs, specialized.symbols)

    def _specialized(self, leaves: Sequence[signature.Leaf]) -> _Specialized:
        key = tuple(map(signature.type_of, leaves))
        with self._shapes_lock:
            if key in self._shapes:
                self._shapes.move_to_end(key)
                return self._shapes[key]
        specialized = self._specialize(signature.measure(self._manifest, leaves, self._device))
        with self._shapes_lock:
            self._shapes[key] = specialized
            if len(self._shapes) > MAX_LOADED_SHAPES:
                self._shapes.popitem(last=False)
        return specialized

    def _specialize(self, symbols: Mapping[str, int]) -> _Specialized:
        compiler = self._accelerator.compiler(programs.compiler_name(self._accelerator), self._device)
        program = programs.outline(self._manifest, self._module, symbols, self._device)
        executable = self._stored(program, symbols, compiler) or cache.load_if_cached(program, compiler)
        if executable is None:
            with events.building(self._name) as build:
                build.lowered(programs.specialize(self._manifest, self._module, symbols, self._device))
                executable = build.fetched(cache.fetch(build.program, compiler))

        def fixed(entry: manifest.Input) -> torch.Tensor | None:
            if entry.role == "symbol":
                value = symbols[self._manifest.symbols[entry.index].name]
                return torch.tensor(value, dtype=entry.dtype, device=self._device)
            return self._weights[entry.index] if entry.role == "weight" else None

        inputs = list(map(fixed, self._manifest.inputs))
        ready = {i for i, x in enumerate(inputs) if x is not None and x.shape == program.inputs[i].shape}
        shapes = [entry.sizes(symbols) for entry in self._manifest.outputs]
        layouts = [Layout(shape, dense_strides(shape, range(len(shape)))) for shape in shapes]
        return _Specialized(symbols, Launcher(program, executable, ready), layouts, inputs)

    def _stored(self, program: Program, symbols: Mapping[str, int], compiler: Compiler) -> Executable | None:
        """The file's own code. It stays out of the cache, where `executables=False` would find it."""
        if symbols != self._manifest.example:
            return None
        for target, binary in self._binaries:
            if target != to_json(compiler.target):
                log.info("%s holds code for another machine, compiler or thread count", self._name)
                continue
            try:
                return compiler.load(binary, program)
            except CompileError as error:
                log.warning("The code in %s does not load, so it is compiled again. %s", self._name, error)
        return None

    def _refuse_aliases(self, inputs: Sequence[torch.Tensor]) -> None:
        """The trace knows nothing of a write to one argument showing in another."""
        entries = self._manifest.inputs
        for changed in self._updates.keys() & self._arguments.keys():
            for other in self._arguments.keys() - {changed}:
                (start, end), (other_start, other_end) = _extent(inputs[changed]), _extent(inputs[other])
                if max(start, other_start) < min(end, other_end):
                    raise trees.InputError(
                        f"The model changes {entries[changed].name}, which shares memory with "
                        f"{entries[other].name}. Pass a copy of one."
                    )


def _extent(x: torch.Tensor) -> tuple[int, int]:
    span = x.numel() and 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + span * x.element_size()
