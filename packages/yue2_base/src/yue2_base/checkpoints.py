"""Checkpoints: a folder or Hub repo with `config.json` and safetensors weights, sharded or not."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from huggingface_hub import ModelHubMixin, cached_assets_path, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yue2_base import NANO, InputError, commands
from yue2_base.devices import choose_device, choose_dtype
from yue2_base.files import file_record, read_json, whole_file, whole_path, write_json, write_text
from yue2_base.layers import FUSED_NAME, FusableProjections, Int8Linear, PackedLinear, concatenate

CONFIG, WEIGHTS, MANIFEST = "config.json", "model.safetensors", "weights_manifest.json"
INDEX, SHARDS = "model.safetensors.index.json", "model-*-of-*.safetensors"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
REMEMBER_DIGESTS_FROM_BYTES = 2**24

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Where a tensor is stored."""

    shape: tuple[int, ...]
    path: Path
    version: str


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, name: str | Path, extra_files: Sequence[str] = (), progress: bool = True, **hub: Any) -> Self:
        """A local folder, or a Hub repo of which only the needed files are fetched. `hub` goes to the download."""
        folder = Path(os.path.expanduser(name))  # noqa: PTH111  Unlike pathlib, it leaves an unknown ~name alone.
        if folder.is_dir():
            return cls(folder.absolute())
        if folder.is_file():
            raise InputError(f"{name} is a file; name the folder that holds {CONFIG} and {WEIGHTS}")
        if isinstance(name, Path) or folder.is_absolute() or name.startswith(".") or name.count("/") != 1:
            raise FileNotFoundError(f"there is no checkpoint folder {name} (a Hub repo is named owner/model)")
        return cls(_download(name, [CONFIG, WEIGHTS, INDEX, SHARDS, MANIFEST, *extra_files], progress, hub))

    def file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise InputError(f"{self.folder} is not a whole checkpoint: it has no {name}")
        return self.folder / name

    def weight_files(self) -> list[Path]:
        if (self.folder / WEIGHTS).exists() or not (self.folder / INDEX).exists():
            return [self.file(WEIGHTS)]
        shards = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(Path(str(name)).name == name for name in shards.values()):
            raise InputError(f"{self.folder / INDEX} must map tensors to files in the same folder")
        return [self.file(name) for name in sorted(set(shards.values()))]

    @cached_property
    def contents(self) -> dict[str, Entry]:
        contents = {}
        for path in self.weight_files():
            version = _version(path)
            with _open_weights(path) as file:
                for name in file.offset_keys():
                    tensor = file.get_slice(name)
                    if tensor.get_dtype().startswith(("F8", "F4", "I8", "U8")):
                        raise InputError(f"{path} is quantized ({name} is {tensor.get_dtype()}); use the original")
                    contents[name] = Entry(tuple(tensor.get_shape()), path, version)
        return contents

    def read(self, name: str) -> Tensor:
        """A tensor in a memory map of its own, whose pages leave memory with it. Keep a copy, not the tensor."""
        path = self.contents[name].path
        if _version(path) != self.contents[name].version:
            raise InputError(f"{path} has changed since it was opened; start again")
        with _open_weights(path) as file:
            return file.get_tensor(name)

    def fingerprint(self, verify: bool = True, progress: bool = False) -> dict[str, Any]:
        """Sizes and digests that identify the model. With `verify`, they must agree with its manifest, if any."""
        files = {path.name: _remembered_record(path, progress) for path in self.weight_files()}
        if verify and (self.folder / MANIFEST).exists():
            listed = read_json(self.folder / MANIFEST).get("files")
            for name, record in files.items():
                entry = listed.get(name) if isinstance(listed, dict) else None
                if not isinstance(entry, dict) or entry.get("sha256") != record["sha256"]:
                    raise InputError(f"{self.folder / name} does not match {MANIFEST}: it is damaged or was changed")
        return {"files": files, "config_sha256": file_record(self.file(CONFIG))["sha256"]}


class Pretrained(nn.Module, ModelHubMixin):
    """A network that loads from, and saves to, its released layout. It is built from one `config`."""

    model_type: ClassVar[str]
    config_class: ClassVar[Any]  # Has `from_dict` and `to_dict`.
    extra_files: ClassVar[tuple[str, ...]] = ()  # They travel with the weights, from `checkpoint` to each save.
    float32_parts: ClassVar[tuple[str, ...]] = ()  # Whatever the dtype. Tensors' names start with these.
    nano: ClassVar[Path | None] = None  # The small checkpoint that ships with the package.
    short_names: ClassVar[dict[str, str]] = {}  # Of the released repos.
    config: Any
    checkpoint: Checkpoint | None = None
    _loading: tuple[torch.device, torch.dtype, bool, Sequence[str]]

    def released_state(self) -> dict[str, Tensor]:
        """The weights under their released names and shapes."""
        return self.state_dict()

    def from_released(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The inverse of `released_state` for one tensor, given a way to read released ones by name."""
        return read(name)

    @classmethod
    def find(cls, name: str | Path, progress: bool = True, **hub: Any) -> Checkpoint:
        """As `Checkpoint.find`, but it also takes "nano" and the short names. A folder of such a name is "./nano"."""
        if name == NANO and cls.nano:
            return Checkpoint(cls.nano)
        name = cls.short_names.get(name, name) if isinstance(name, str) else name
        return Checkpoint.find(name, cls.extra_files, progress, **hub)

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        path = checkpoint.file(CONFIG)
        settings = read_json(path)
        if settings.get("model_type") != cls.model_type:
            raise InputError(f"{path} describes a {settings.get('model_type')!r} model, not {cls.model_type!r}")
        with _blaming(path):
            return cls.config_class.from_dict(settings)

    @classmethod
    def outline(cls, checkpoint: Checkpoint) -> Self:
        """The network without weights, once the checkpoint is known to fit it. Only headers are read."""
        config = cls.read_config(checkpoint)
        with _blaming(checkpoint.file(CONFIG)), torch.device("meta"), _SkipInitialisation():
            model = cls(config)
        found = {name: entry.shape for name, entry in checkpoint.contents.items()}
        needed = {name: tuple(tensor.shape) for name, tensor in model.released_state().items()}
        faults = {
            "missing": [name for name in needed if name not in found],
            "unexpected": [name for name in found if name not in needed],
            "of the wrong shape": [name for name in needed if found.get(name, needed[name]) != needed[name]],
        }
        if causes := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
            raise InputError(f"the tensors in {checkpoint.folder} do not fit its {CONFIG}: {'; '.join(causes)}")
        model.checkpoint = checkpoint
        return model

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        name: str | Path | Checkpoint,
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float32",
        frozen: bool = False,
        int8: Sequence[str] = (),
        defer: Sequence[str] = (),
        verify_hashes: bool = True,
        progress: bool = True,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
    ) -> Self:
        """Load a folder or Hub repo.

        A `frozen` model is faster, but cannot be trained or moved. The parts named in `defer` stay unread
        until `load` is called. Those in `int8` get 8-bit linear layers, which approximate.
        """
        device = choose_device(device)
        dtype = choose_dtype(dtype, device)
        hub: dict[str, Any] = dict(
            zip(HUB_OPTIONS, (revision, token, cache_dir, local_files_only, force_download), strict=True)
        )
        checkpoint = name if isinstance(name, Checkpoint) else cls.find(name, progress, **hub)
        model = cls.outline(checkpoint)
        if verify_hashes and (checkpoint.folder / MANIFEST).exists():
            checkpoint.fingerprint(progress=progress)
        model._loading = device, dtype, frozen, int8
        if frozen:
            _fuse_unread_projections(model)
        model.requires_grad_(not frozen).eval().load(progress, but=defer)
        return model

    def load(
        self,
        progress: bool = False,
        but: Sequence[str] = (),
        label: str | None = None,
        on_module: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Read the weights that are still unread. `on_module` gets each module's name once it has its tensors."""
        unread = {
            path: tensors
            for path, module in self.named_modules()
            if (tensors := _unread_tensors(module)) and path.partition(".")[0] not in but
        }
        if not unread or not self.checkpoint:
            return
        device, dtype, frozen, int8 = self._loading
        size = sum(tensor.numel() for tensors in unread.values() for tensor in tensors.values()) * dtype.itemsize
        with commands.progress(label or f"load {self.model_type}", size / 1e6, "MB", progress) as advance:
            for path, tensors in unread.items():
                module = self.get_submodule(path)
                rounds = path.partition(".")[0] in int8
                packs = type(module) is nn.Linear and (rounds or (frozen and device.type == "cpu"))
                for name in tensors:
                    full_name = f"{path}.{name}".lstrip(".")
                    float_dtype = torch.float32 if full_name.startswith(self.float32_parts) else dtype
                    stored = [self.from_released(part, self.checkpoint.read) for part in self._list_parts(full_name)]
                    tensor_dtype = float_dtype if stored[0].is_floating_point() else None
                    target = stored[0].device if packs else device  # A packed layer copies its own weights.
                    tensors[name] = concatenate([part.to(target, tensor_dtype, copy=not packs) for part in stored])
                if packs:
                    self.set_submodule(
                        path, Int8Linear(**tensors, device=device) if rounds else PackedLinear(**tensors)
                    )
                else:
                    module.load_state_dict(tensors, strict=False, assign=True)
                advance(sum(tensor.nbytes for tensor in tensors.values()) / 1e6)
                tensors.clear()  # Releases the memory map.
                on_module(path)

    def _list_parts(self, tensor_name: str) -> list[str]:
        """The state dict's tensors that this one concatenates."""
        parent, is_fused, suffix = tensor_name.partition(f".{FUSED_NAME}.")
        if not is_fused:
            return [tensor_name]
        module = self.get_submodule(parent)
        assert isinstance(module, FusableProjections)
        return [f"{parent}.{name}.{suffix}" for name in module.projection_names]

    def unload(self, parts: Sequence[str]) -> None:
        """Free these parts, which are then unread again. Changes to them are lost."""
        assert self.checkpoint
        blank, frozen = self.outline(self.checkpoint), self._loading[2]
        if frozen:
            _fuse_unread_projections(blank)
        blank.requires_grad_(not frozen).eval()
        for name in parts:
            self.set_submodule(name, blank.get_submodule(name))

    def save_pretrained(self, *args: Any, **options: Any) -> str | None:
        self.load()
        if any(isinstance(module, Int8Linear) for module in self.modules()):
            raise InputError("a model that was loaded in int8 cannot be saved; load it without int8")
        return super().save_pretrained(*args, **options)

    def _save_pretrained(self, save_directory: Path) -> None:
        # The mixin has just removed the old configuration, so that is written first.
        write_json(save_directory / CONFIG, {"model_type": self.model_type, **self.config.to_dict()})
        for name in self.extra_files:
            if self.checkpoint and (self.checkpoint.folder / name).exists():
                with whole_file(save_directory / name) as file:
                    file.write(self.checkpoint.file(name).read_bytes())
        (save_directory / MANIFEST).unlink(missing_ok=True)
        write_tensors(save_directory / WEIGHTS, self.released_state(), {"format": "pt"})  # transformers asks for that.
        write_json(save_directory / MANIFEST, {"schema": 1, "files": {WEIGHTS: file_record(save_directory / WEIGHTS)}})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with whole_path(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would make the file private.
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        partial.chmod(mode)


@contextmanager
def _blaming(config: Path) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{config} is not a usable configuration: {commands.describe(error)}") from None


def _fuse_unread_projections(model: nn.Module) -> None:
    for module in [module for module in model.modules() if isinstance(module, FusableProjections)]:
        layers: list[Any] = module.projections
        output_counts = [layer.out_features for layer in layers]
        with torch.device("meta"), _SkipInitialisation():
            fused = type(layers[0])(layers[0].in_features, sum(output_counts), layers[0].bias is not None)
        module.fuse_projections(fused, output_counts)


def _unread_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if tensor.is_meta}


def _remembered_record(path: Path, progress: bool) -> dict[str, Any]:
    """As `file_record`, but gigabytes are hashed once for as long as the file stays untouched."""
    status = path.stat()
    if status.st_size < REMEMBER_DIGESTS_FROM_BYTES:
        return file_record(path)
    name = hashlib.sha256(f"{path.resolve()!r} {_version(path)} {status.st_ctime_ns}".encode()).hexdigest()
    with suppress(OSError):
        return {"sha256": (cached_assets_path("yue2", "digests") / name).read_text(), "bytes": status.st_size}
    with commands.progress(f"check {path.name}", status.st_size / 1e6, "MB", progress) as advance:
        record = file_record(path, lambda count: advance(count / 1e6))
    with suppress(OSError):  # A read-only cache only costs time.
        write_text(cached_assets_path("yue2", "digests") / name, record["sha256"])
    return record


def _version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _download(repo: str, patterns: list[str], progress: bool, hub: dict[str, Any]) -> Path:
    try:
        is_new = not try_to_load_from_cache(repo, CONFIG, hub.get("cache_dir"), hub.get("revision"))
        folder = snapshot_download(repo, allow_patterns=patterns, tqdm_class=tqdm if progress else _NoBar, **hub)
    except Exception as error:  # The Hub's client raises its own, httpx's and built-in errors.
        cause = "offline, and not in the cache" if hub.get("local_files_only") else str(error).partition("\n")[0]
        small = f"; the small model named {NANO} needs no download" * repo.startswith("m-a-p/")
        raise FileNotFoundError(
            f"cannot download {repo} ({cause.rstrip('. ')}); to use a copy on disk, give the path of its folder{small}"
        ) from error
    if is_new and repo.startswith("m-a-p/"):
        logger.warning(f"The weights of {repo} are licensed CC BY-NC 4.0: non-commercial use, with attribution.")
    return Path(str(folder))


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or is not a safetensors file ({error})") from None


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class _SkipInitialisation(TorchFunctionMode):
    """Random initialisation on the meta device does nothing, but takes a second to import its machinery."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
