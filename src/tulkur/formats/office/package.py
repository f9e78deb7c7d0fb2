"""Reads the ZIP container of an Office file within size limits, and writes it with new parts."""

import io
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from urllib.parse import unquote
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from tulkur.errors import TulkurError
from tulkur.formats.office.xml_part import XmlPart

MAX_PART_COUNT = 20_000
MAX_UNPACKED_BYTES = 500_000_000
MAX_XML_BYTES = 100_000_000
"""For all parts that are parsed, as is `MAX_TAG_COUNT`."""
MAX_TAG_COUNT = 3_000_000

_CONTENT_TYPES_NAME = "[content_types].xml"
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")
_ENCRYPTED_FLAG = 1
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)
_MAIN_CONTENT_TYPES = {
    "docx": re.compile(r"[\w./-]{1,60}(wordprocessingml|ms-word)\.[\w.]{1,60}\.main\+xml"),
    "pptx": re.compile(r"[\w./-]{1,60}(presentationml|ms-powerpoint)\.[\w.]{1,60}\.main\+xml"),
    "xlsx": re.compile(r"[\w./-]{1,60}(spreadsheetml|ms-excel)\.[\w.]{1,60}\.main\+xml"),
}


class Package:
    """An Open Packaging Conventions archive. Part names are in lower case, without a first slash.

    Raises:
        TulkurError: If `data` is not a valid file of `format`, or exceeds a size limit.
    """

    def __init__(self, data: bytes, format: str) -> None:
        self.format = format
        self._xml_byte_count = 0
        self._tag_count = 0
        self._check_signature(data)
        with self._convert_zip_errors():
            self._archive = ZipFile(io.BytesIO(data))
        self._members = self._index_members()
        self.content_types = self._read_content_types()
        """The content type of each part in lower case, in archive order."""
        self._check_main_part()
        with self._convert_zip_errors():
            if damaged_name := self._archive.testzip():
                raise BadZipFile(f"the part {damaged_name} is damaged")

    def parse_parts(self, names: Sequence[str]) -> list[XmlPart]:
        """Parse the parts `names`, after checking the size limits for all of them."""
        self._xml_byte_count += sum(self._members[name].file_size for name in names)
        _check_limit(self._xml_byte_count, MAX_XML_BYTES, "bytes of XML")
        contents = [self._read_member(self._members[name]) for name in names]
        self._tag_count += sum(content.count(b"<") for content in contents)
        _check_limit(self._tag_count, MAX_TAG_COUNT, "XML tags")
        return [
            XmlPart(self._members[name].filename, content)
            for name, content in zip(names, contents, strict=True)
        ]

    def serialize(self, new_contents: Mapping[str, bytes]) -> bytes:
        """Return the archive with `new_contents`, whose keys are `XmlPart.name` values."""
        output = io.BytesIO()
        with self._convert_zip_errors(), ZipFile(output, "w") as archive:
            for member in self._archive.infolist():
                new_member = ZipInfo(member.filename, member.date_time)
                new_member.compress_type = member.compress_type
                new_member.create_system = member.create_system
                new_member.external_attr = member.external_attr
                if member.filename in new_contents:
                    archive.writestr(new_member, new_contents[member.filename])
                    continue
                with self._archive.open(member) as source, archive.open(new_member, "w") as target:
                    shutil.copyfileobj(source, target)
        return output.getvalue()

    def _check_signature(self, data: bytes) -> None:
        if not data.startswith(_COMPOUND_FILE_SIGNATURE):
            return
        if _ENCRYPTED_STREAM_NAME in data:
            raise TulkurError("the file is encrypted; save a copy without a password")
        raise TulkurError(f"the file is in the Office 97-2003 format; save it as .{self.format}")

    def _index_members(self) -> dict[str, ZipInfo]:
        members = self._archive.infolist()
        _check_limit(len(members), MAX_PART_COUNT, "parts")
        unpacked_bytes = sum(member.file_size for member in members)
        _check_limit(unpacked_bytes, MAX_UNPACKED_BYTES, "bytes when unpacked")
        members_by_name = {}
        for member in members:
            name = _normalize_part_name(member.filename)
            if member.flag_bits & _ENCRYPTED_FLAG:
                raise TulkurError(f"the part {name} is encrypted; save a copy without a password")
            # zipfile does not bound the output of the other decompressors.
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise self._build_error(f"{name} has compression method {member.compress_type}")
            if name in members_by_name:
                raise self._build_error(f"it has two parts named {name}")
            members_by_name[name] = member
        return members_by_name

    def _read_content_types(self) -> dict[str, str]:
        if _CONTENT_TYPES_NAME not in self._members:
            raise self._build_error("it has no [Content_Types].xml")
        [declarations] = self.parse_parts([_CONTENT_TYPES_NAME])
        types_by_name = {}
        types_by_extension = {}
        for element in declarations.root:
            content_type = element.get("ContentType", "").lower()
            if name := element.get("PartName"):
                types_by_name[_normalize_part_name(name)] = content_type
            elif extension := element.get("Extension"):
                types_by_extension[extension.lower()] = content_type
        return {
            name: types_by_name.get(name) or types_by_extension.get(name.rpartition(".")[2], "")
            for name in self._members
            if name != _CONTENT_TYPES_NAME
        }

    def _check_main_part(self) -> None:
        formats = [
            format
            for format, pattern in _MAIN_CONTENT_TYPES.items()
            if any(map(pattern.fullmatch, set(self.content_types.values())))
        ]
        if not formats:
            raise self._build_error("it has no main part")
        if self.format not in formats:
            raise TulkurError(
                f"expected a {self.format.upper()} file, but the content is {formats[0].upper()}"
            )

    def _read_member(self, member: ZipInfo) -> bytes:
        # Without a size argument, `read` inflates the whole stream before it truncates it.
        with self._convert_zip_errors(), self._archive.open(member) as file:
            return file.read(member.file_size)

    @contextmanager
    def _convert_zip_errors(self) -> Iterator[None]:
        try:
            yield
        except _ZIP_ERRORS as error:
            raise self._build_error(str(error) or "it is truncated") from None

    def _build_error(self, reason: str) -> TulkurError:
        return TulkurError(
            f"not a valid {self.format.upper()} file ({reason}); open it and save it again"
        )


def _normalize_part_name(name: str) -> str:
    return unquote(name).replace("\\", "/").removeprefix("/").lower()


def _check_limit(count: int, max_count: int, unit: str) -> None:
    if count > max_count:
        raise TulkurError(
            f"the file has {count:,} {unit}, and the limit is {max_count:,}; split it"
        )
