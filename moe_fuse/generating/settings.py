"""Reads the checkpoint's settings that an exported folder carries."""

import json
from pathlib import Path
from typing import Any

from moe_fuse.errors import MoeFuseError
from moe_fuse.generating.interface import MANIFEST
from moe_fuse.generating.sampling import Sampling


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent. A setting of null counts as absent too, at any depth."""
    try:
        settings = json.loads(path.read_bytes(), object_hook=_without_nulls) if path.exists() else {}
        return dict(settings.items())  # fails for JSON that is no object
    except (AttributeError, OSError, ValueError) as error:
        raise MoeFuseError(f"cannot read {path}: {error}; export the checkpoint again") from error


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


class Settings:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            raise MoeFuseError(f"{folder} has no {MANIFEST}; give a folder that `moe-fuse export` wrote")
        config = read_json(folder / "config.json")
        self.model: dict[str, Any] = config | config.get("text_config", {})
        self.generation = read_json(folder / "generation_config.json")
        if "vocab_size" not in self.model:
            raise MoeFuseError(f"{folder / 'config.json'} is missing or has no vocab_size; export the checkpoint again")
        self.vocabulary: int = self.model["vocab_size"]
        self.context: int | None = self.model.get("max_position_embeddings")

    @property
    def stop_tokens(self) -> list[int]:
        ids = self.generation.get("eos_token_id", self.model.get("eos_token_id", []))
        return ids if isinstance(ids, list) else [ids]

    def sampling(self, temperature: float | None = None, top_p: float | None = None) -> Sampling:
        """The checkpoint's own, but for what is given. Giving `top_p` asks for sampling."""
        own = self.generation
        if temperature is None:
            temperature = own.get("temperature", 1.0) if own.get("do_sample") or top_p is not None else 0.0
        top_p = own.get("top_p", 1.0) if top_p is None else top_p
        return Sampling(temperature, top_p, own.get("top_k", 0), own.get("repetition_penalty", 1.0))
