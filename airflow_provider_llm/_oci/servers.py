"""What differs between the servers that a container can run: their images and their flags."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_llm._core.contract.errors import InputError

Flag = tuple[str, ...]  # the name, then its values
Flags = tuple[Flag, ...]

_NAME = re.compile(r"--?[A-Za-z][\w.+-]*")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)

_IMAGE = re.compile(
    r"(?:(?P<managed>dsmc)://|(?P<registry>[a-z0-9-]+(?:\.[a-z0-9-]+)+(?::\d+)?)/)"
    r"(?P<name>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<version>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)


def parse_flags(given: object) -> Flags:
    """From a dict, a list of words, or one string that is split as a shell would but never run by one."""
    flags: list[Flag] = []
    for word in _words_in(given):
        name, equals, value = word.partition("=")
        if "\0" in word:
            raise InputError("a flag cannot hold a NUL")
        if _NAME.fullmatch(name):
            flags.append((name, value) if equals else (name,))
        elif re.match(r"--?[A-Za-z]", word):
            raise InputError("a flag and its value must be separate items, as in ['--max-model-len', '4096']")
        elif flags:
            flags[-1] += (word,)
        else:
            raise InputError("must start with a flag, such as --max-model-len")
    return tuple(flags)


def _words_in(given: object) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str):
        return shlex.split(given)
    if isinstance(given, list | tuple):
        return [_word(item) for item in given]
    if not isinstance(given, Mapping):
        raise InputError("must be a dict, a list of words or a string")
    found = []
    for key, value in given.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list | tuple) else [value]
            found += [key if str(key).startswith("-") else f"--{key}", *map(_word, values)]
    return [str(word) for word in found]


def _word(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":")) if isinstance(value, Mapping) else str(value)


def merge(*layers: Flags) -> Flags:
    """A later layer's flag replaces an earlier one's. Within a layer a flag may repeat."""
    merged: Flags = ()
    for layer in layers:
        names = {flag[0] for flag in layer}
        merged = (*(flag for flag in merged if flag[0] not in names), *layer)
    return merged


def words(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag]


def as_text(flags: Flags) -> str:
    """For images whose start script splits one variable."""
    for flag in flags:
        check_plain(f"The value of {flag[0]}", *flag)
    return " ".join(words(flags))


def check_plain(what: str, *values: str) -> None:
    """Only words that no shell would touch may reach a start script."""
    if not all(map(_PLAIN_WORD.fullmatch, values)):
        raise InputError(
            f"{what} holds spaces, quotes or other shell syntax. "
            "This image reads it from a script, so only letters, digits and _@%+=:,./- are allowed."
        )


class Image(NamedTuple):
    registry: str  # "dsmc" for the images that Oracle manages
    name: str
    version: str
    digest: str | None

    @property
    def is_managed(self) -> bool:
        return self.registry == "dsmc"

    @property
    def path(self) -> str:
        return f"{self.registry}{'://' if self.is_managed else '/'}{self.name}:{self.version}"


def parse_image(path: str) -> Image:
    found = _IMAGE.fullmatch(path)
    if not found or not found["version"]:
        raise InputError("must read <registry>/<namespace>/<name>:<version>, or dsmc://<name>:<version>")
    return Image(found["managed"] or found["registry"], found["name"], found["version"], found["digest"])


@dataclass(frozen=True)
class Server:
    """A flag that is None is one that the server does not have."""

    model_flag: str | None = None
    name_flag: str | None = None
    host_flag: str | None = None
    port_flag: str | None = None
    parallel_flag: str | None = None
    context_flag: str | None = None
    presets: Flags = ()
    also_restricted: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    takes_abbreviations: bool = False

    @property
    def restricted(self) -> list[str]:
        ours = (self.model_flag, self.name_flag, self.host_flag, self.port_flag, *(flag[0] for flag in self.presets))
        return [name for name in (*ours, *self.also_restricted) if name]

    def accept(self, flags: Flags) -> Flags:
        """The user's flags under their usual names. Refuses those that the deployment depends on."""
        usual = tuple((self._usual_name(name), *values) for name, *values in flags)
        for name, *_ in usual:
            if any(name == ours or (self.takes_abbreviations and ours.startswith(name)) for ours in self.restricted):
                raise InputError(f"The flag {name} is restricted. So are: {', '.join(self.restricted)}.")
        return usual

    def _usual_name(self, name: str) -> str:
        if not self.model_flag:  # a custom image's spelling is its own
            return name
        flag, dot, key = name.partition(".")
        return self.aliases.get(flag, flag.replace("_", "-")) + dot + key


# Presets and restrictions follow those of Oracle's own containers in oracle-ads 2.15.2.
SERVERS = {
    "vllm": Server(
        model_flag="--model",
        name_flag="--served-model-name",
        host_flag="--host",
        port_flag="--port",
        parallel_flag="--tensor-parallel-size",
        context_flag="--max-model-len",
        presets=(("--seed", "42"),),
        aliases={"-tp": "--tensor-parallel-size", "-q": "--quantization"},
        env={"SHM_SIZE": "10g"},
        takes_abbreviations=True,
    ),
    "tgi": Server(
        model_flag="--model-id",
        host_flag="--hostname",
        port_flag="--port",
        parallel_flag="--num-shard",
        context_flag="--max-total-tokens",
        also_restricted=("--num-shard", "--sharded", "--trust-remote-code"),
        aliases={"-p": "--port"},
        env={"SHM_SIZE": "10g"},
    ),
    "llama.cpp": Server(
        model_flag="--model",
        name_flag="--alias",
        host_flag="--host",
        port_flag="--port",
        context_flag="--ctx-size",
        aliases={"-m": "--model", "-a": "--alias", "-c": "--ctx-size", "-ngl": "--n-gpu-layers"},
    ),
    "custom": Server(),
}
