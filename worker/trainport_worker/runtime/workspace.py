"""Puts a job's code in its scratch folder, imports it, and makes the objects that it names."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainport.defaults.custom import split_class
from trainport.refusal import suggest
from trainport.spec import CodePart
from trainport_worker.runtime.blame import CODE_FOLDER, Blame
from trainport_worker.runtime.bundles import project_root, unpack
from trainport_worker.runtime.errors import JobFailure, is_disk_full, is_out_of_memory
from trainport_worker.runtime.once import made_once

_ERROR_CODES = {"model": "invalid_model", "loss": "invalid_model", "dataset": "user_code"}


class Workspace:
    """It changes the process's folder and import path, so a process has only one."""

    def __init__(self, scratch_dir: Path, bundles: Mapping[str, Path]) -> None:
        self.blame = Blame(scratch_dir)
        self._folder = scratch_dir / CODE_FOLDER
        self._bundles = bundles
        self._modules: dict[str, ModuleType] = {}
        self._is_in_bundle = False

    @contextmanager
    def blaming(self, field: str, advice: Callable[[], str] = str) -> Iterator[None]:
        """An exception in the block is the fault of this part of the job."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, JobFailure) or is_out_of_memory(error) or is_disk_full(error):
                raise
            message = f"{self.blame.summary(error)}\n{advice()}".strip()
            raise JobFailure(_ERROR_CODES[field], message) from error

    def find(self, field: str, part: CodePart, fits: Callable[[type], bool]) -> Callable[..., Any]:
        """The class or function of a part. `fits` picks the class where the part names none."""
        module_name, name = split_class(part.class_ or "")
        with self.blaming(field):
            if part.bundle:
                module = self._import_from_bundle(field, part.bundle, module_name)
            else:
                module = self._import_text(field, part.code or "")
        defined = {
            key: value
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        }
        if not name:
            name = _only_class(field, defined, fits)
        found: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(found):
            advice = suggest(name, defined) if defined else "It defines no class at all."
            raise JobFailure(_ERROR_CODES[field], f"The code has no class {name!r}. {advice}")
        return found

    def call(
        self,
        field: str,
        maker: Callable[..., Any],
        args: Mapping[str, Any] | None,
        offered: Mapping[str, Callable[[], Any]] | None = None,
    ) -> Any:
        """`offered` fills those of the required arguments that `args` leaves out."""
        arguments = dict(args or {})
        with self.blaming(field):
            signature = inspect.signature(maker)
            for name, offer in (offered or {}).items():
                wanted = signature.parameters.get(name)
                is_missing = wanted and wanted.default is wanted.empty and name not in arguments
                if is_missing and (value := offer()) is not None:
                    arguments[name] = value
            try:
                signature.bind(**arguments)
            except TypeError as error:
                name = getattr(maker, "__name__", "The class")
                message = f"{name}{signature} cannot be called: {error}. Fix {field}.args."
                raise JobFailure(_ERROR_CODES[field], message) from None
            return maker(**arguments)

    def _import_text(self, field: str, code: str) -> ModuleType:
        # Parts that give the same text share its classes and its globals.
        if code not in self._modules:

            def write(folder: Path) -> None:
                (folder / f"{field}.py").write_text(code, encoding="utf-8")

            path = made_once(self._folder / field, write) / f"{field}.py"
            if not self._is_in_bundle:
                os.chdir(path.parent)
            module = sys.modules[f"custom_{field}"] = ModuleType(f"custom_{field}")
            module.__file__ = str(path)
            # From the text and not the file, whose coding line may no longer be true.
            exec(compile(code.removeprefix("\ufeff"), path, "exec"), vars(module))
            self._modules[code] = module
        return self._modules[code]

    def _import_from_bundle(self, field: str, bundle: str, name: str) -> ModuleType:
        folder = made_once(self._folder / bundle, lambda into: unpack(self._bundles[bundle], into))
        top = name.partition(".")[0]

        def has_module(root: Path) -> bool:
            return (root / top).is_dir() or (root / f"{top}.py").is_file()

        root = project_root(folder, has_module)
        home = next((place for place in (root, root / "src") if has_module(place)), None)
        if home is None:
            paths = [path.relative_to(root).with_suffix("") for path in sorted(root.rglob("*.py"))]
            modules = [".".join(path.parts) for path in paths]
            advice = suggest(name, modules) if modules else "It has no Python file."
            raise JobFailure(_ERROR_CODES[field], f"The bundle has no module {name!r}. {advice}")
        os.chdir(root)
        self._is_in_bundle = True
        if str(home) not in sys.path:
            sys.path.insert(0, str(home))
        found = importlib.util.find_spec(top)
        places = [found.origin or "", *(found.submodule_search_locations or [])] if found else []
        if not any(Path(place).is_relative_to(home) for place in places):
            message = f"The name {top!r} is taken by another module on the worker. Rename yours."
            raise JobFailure(_ERROR_CODES[field], message)
        return importlib.import_module(name)


def _only_class(field: str, defined: Mapping[str, Any], fits: Callable[[type], bool]) -> str:
    names = [name for name, value in defined.items() if isinstance(value, type) and fits(value)]
    if len(names) != 1:
        problem = f"several classes that could be the {field}" if names else f"no {field} class"
        advice = suggest("", names or defined) if defined else ""
        message = f"The code defines {problem}. Name yours as {field}.class. {advice}"
        raise JobFailure(_ERROR_CODES[field], message.strip())
    return names[0]
