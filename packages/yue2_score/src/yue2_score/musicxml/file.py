"""MusicXML as a file: its zip archive, its encoding, and the limits on both."""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from html import unescape
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from yue2_base.files import encoding_of
from yue2_score.errors import MAX_BYTES, ScoreError

MAX_TAGS = 4_000_000  # More than real files of MAX_BYTES have; tiny tags could otherwise fill the memory.
CONTAINER = "META-INF/container.xml"
SCORE_NAME = "score.musicxml"


def root_of(data: bytes) -> Element:
    """The <score-partwise> element of a plain or zipped file."""
    root = _parsed(_unzipped(data) if data.startswith(b"PK") else data)
    if root.tag == "score-timewise":
        raise ScoreError("timewise MusicXML cannot be read; export it as partwise, as notation programs do")
    if root.tag != "score-partwise":
        raise ScoreError(f"it is XML, but not a MusicXML score: it starts with <{root.tag:.40}>")
    return root


def zipped(document: bytes) -> bytes:
    """An .mxl archive. Its members carry no date, so equal scores give equal files."""
    container = f'<container><rootfiles><rootfile full-path="{SCORE_NAME}"/></rootfiles></container>'
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("mimetype"), "application/vnd.recordare.musicxml")
        archive.writestr(zipfile.ZipInfo(CONTAINER), container, zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo(SCORE_NAME), document, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _unzipped(data: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _member(archive, _score_name(archive))
    except ScoreError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ScoreError(f"the zip archive is damaged or locked: {error!s:.100}") from None


def _score_name(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    # Not parsed as XML: an apostrophe in the title often breaks it.
    container = _member(archive, CONTAINER).decode(errors="replace") if CONTAINER in names else ""
    listed = re.search(r"""full-path=(["'])(.{1,500}?)\1""", container)
    candidates = [unescape(listed[2])] if listed else []
    candidates += [name for name in names if re.fullmatch(r"(?!META-INF|__MACOSX).*\.(music)?xml", name, re.I)]
    for name in candidates:
        if name in names:
            return name
    raise ScoreError("the zip archive holds no MusicXML score")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.file_size > MAX_BYTES:
        raise ScoreError(f"the zip archive unpacks to too much: the limit is {MAX_BYTES >> 20} MiB")
    # Only with these two does a bounded read bound the work, should the stated size be false.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ScoreError("the zip archive is not packed with deflate, as MusicXML must be")
    with archive.open(entry) as file:
        return file.read(MAX_BYTES)


def _parsed(data: bytes) -> Element:
    def refuse_definitions(name: str, system: str | None, public: str | None, has_definitions: int) -> None:
        if has_definitions:
            raise ScoreError("XML that defines its own entities is not read", parser.CurrentLineNumber)

    text = _decoded(data).lstrip("\ufeff \t\r\n")
    if not text:
        raise ScoreError("it is empty")
    if text.count("<") > MAX_TAGS:
        raise ScoreError(f"it is too large: the limit is {MAX_TAGS:,} XML tags")
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse_definitions
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise ScoreError(f"it is not valid XML: {expat.ErrorString(error.code)}", error.lineno) from None
    return builder.close()


def _decoded(data: bytes) -> str:
    """As the file declares. Expat itself knows no East Asian encodings, and refuses Latin-1 that claims to be UTF-8."""
    if declared := re.match(rb"""<\?xml[^>]*encoding=["']((?i:gb|big5|euc|shift|iso|windows|cp)[\w-]*)""", data[:200]):
        with suppress(LookupError, UnicodeError):
            return data.decode(declared[1].decode())
    return data.decode(encoding_of(data) or "utf-8", "replace")
