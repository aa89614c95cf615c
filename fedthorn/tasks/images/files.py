"""Finding the files that are images, whether or not they can be read."""

from dataclasses import dataclass
from pathlib import Path

from fedthorn.errors import InputError
from fedthorn.tasks.images.pixels import is_readable

MAX_DEPTH = 32
_IMAGES = frozenset(
    "apng avif bmp dib gif j2k jfif jp2 jpe jpeg jpg jpx mpo pbm pcx pgm pjp pjpeg png pnm ppm qoi "
    "tga tif tiff webp "
    # These are found only to be refused by name.
    "arw cr2 cr3 czi dcm dds dicom dng emf eps exr fit fits hdr heic heif hif ico jxl jxr mha nd2 "
    "ndpi nef nii nrrd orf pfm psd raf raw rw2 svg svs wmf xbm xcf xpm".split()
)
_OTHERS = frozenset(
    "7z cache ckpt csv db doc docx gz ini json lnk md ods odt parquet pdf pkl pptx pt pth pyc rar "
    "safetensors tar tgz txt xls xlsx xml zip".split()
)


@dataclass(frozen=True)
class Folder:
    """A folder's own images, and those of its folders that hold any."""

    path: Path
    images: list[Path]
    inner: list["Folder"]

    @property
    def name(self) -> str:
        return self.path.name

    def all_images(self) -> list[Path]:
        return self.images + [path for folder in self.inner for path in folder.all_images()]


def scan(path: Path, above: tuple[Path, ...] = ()) -> Folder:
    if path.resolve() in above or len(above) > MAX_DEPTH:
        raise InputError(f"{path} links back to itself, or lies over {MAX_DEPTH} folders deep.")
    try:
        entries = sorted(entry for entry in path.iterdir() if not _is_stray(entry.name))
        folders = {entry for entry in entries if entry.is_dir()}
        verdicts = {entry: _is_image(entry) for entry in entries if entry not in folders}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    images = [file for file, verdict in verdicts.items() if verdict]
    # Beside images, such files are notes on them. On their own, they may be a whole class.
    unknown = [file for file, verdict in verdicts.items() if verdict is None]
    inner = (scan(folder, (*above, path.resolve())) for folder in sorted(folders))
    return Folder(
        path,
        images + unknown if len(unknown) > len(images) else images,
        [folder for folder in inner if folder.images or folder.inner],
    )


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def _is_image(path: Path) -> bool | None:
    """None for a binary file of an unknown kind."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    if suffix in _IMAGES:
        return True
    if path.suffix[1:].lower() in _OTHERS or (path.exists() and not path.is_file()):
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    if b"\0" not in start:
        return False
    return start[128:132] == b"DICM" or is_readable(path) or None
