"""The one rule for reruns: the same job is skipped or resumed, and another job's output is refused."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from torch_cfd._support.fingerprints import Fingerprint
from torch_cfd.errors import InputError

Stored = Mapping[str, Any] | None
"""The settings that an output records: None if there is no file, and empty if the file is damaged or not ours."""


@dataclass
class Job:
    """Everything that decides an output's values.

    Args:
        settings: What the output records, as JSON. An input appears as its `Fingerprint`.
        defaults: The value that a setting had before it existed, so that earlier releases' outputs still match.
        canonical: Maps all settings that mean the same to one dict. It is applied to both sides of a comparison.
    """

    settings: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    canonical: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def __post_init__(self) -> None:
        fingerprints = {name: value for name, value in self.settings.items() if isinstance(value, Fingerprint)}
        self.settings = _as_json(self.settings) | fingerprints
        self.defaults = _as_json(self.defaults)

    @classmethod
    def of(cls, *models: BaseModel, **values: Any) -> Self:
        """The job of some settings objects, whose classes give the defaults.

        Args:
            *models: Settings objects.
            **values: Further settings. Where an output lacks one, it counts as None.
        """
        settings: dict[str, Any] = {}
        defaults: dict[str, Any] = {}
        for model in models:
            settings |= model.model_dump()
            for name, declared in type(model).model_fields.items():
                if name in settings and not declared.is_required():
                    defaults[name] = declared.get_default(call_default_factory=True)
        return cls(settings | values, defaults)

    @property
    def key(self) -> str:
        """A short hash of the settings, for the names of temporary files."""
        return hashlib.sha256(json.dumps(self.canonical(self.settings), sort_keys=True).encode()).hexdigest()[:12]

    def differences(self, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The stored and the present value of each setting that differs from `stored`."""
        then = self.defaults | dict(stored)
        for name, value in self.settings.items():
            if isinstance(value, Fingerprint) and value.matches(then.get(name)):
                then[name] = value
        with suppress(ValueError):  # settings that are no longer valid are compared as they stand
            then = self.canonical(then)
        now = self.canonical(self.defaults | self.settings)
        return {name: (then.get(name), now.get(name)) for name in then | now if then.get(name) != now.get(name)}

    def matches(self, stored: Stored) -> bool:
        """Whether an output that records `stored` is this job's."""
        return bool(stored) and not self.differences(stored or {})

    def is_done(self, path: Path, stored: Stored, overwrite: bool) -> bool:
        """Whether a finished output makes the work needless. With `overwrite` it never does.

        Args:
            path: The output.
            stored: The settings that it records.
            overwrite: Whether the user asked to replace it.

        Raises:
            InputError: The output is another job's, and may not be replaced.
        """
        return not overwrite and self.can_resume(path, stored, overwrite)

    def can_resume(self, path: Path, stored: Stored, overwrite: bool) -> bool:
        """Whether unfinished work is this job's. It then continues, so a stopped `--overwrite` loses nothing.

        Args:
            path: The partial file or checkpoint.
            stored: The settings that it records.
            overwrite: Whether the user asked to replace another job's work.

        Raises:
            InputError: The work is another job's, and may not be replaced.
        """
        if self.matches(stored):
            return True
        if stored is None or overwrite:
            return False
        raise self.refusal(path, stored)

    def refusal(self, path: Path, stored: Mapping[str, Any], hint: str = "") -> InputError:
        """The error that says why `path`, which records `stored`, is in the way. `hint` is a further way out."""
        if stored:
            changes = [self._change(name, *values) for name, values in self.differences(stored).items()]
            reason = f"was made with other settings: {'; '.join(changes)}"
        else:
            reason = "exists, and is not an output of this command"
        return InputError(f"{path} {reason}. {hint}Choose another --out, or pass --overwrite to replace it.")

    def _change(self, name: str, then: Any, now: Any) -> str:
        if isinstance(self.settings.get(name), Fingerprint):
            return f"the content of its {name} has changed"
        return (
            f"{name} was {'the default' if then is None else then} and is now {'the default' if now is None else now}"
        )


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as they come back from a file: tuples as lists, and so on."""
    return dict(json.loads(json.dumps(values, default=to_jsonable_python)))
