"""Identifies the JPEG files that DALI decodes reliably. DALI can fail or crash on other files that Pillow reads."""

import re

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # within a scan, the excluded bytes are stuffing and restart markers
_JFIF, _ADOBE, _SCAN, _END = 0xE0, 0xEE, 0xDA, 0xD9
_FRAMES = (0xC0, 0xC2)  # baseline and progressive, with Huffman coding
_TABLES = (0xC4, 0xDB, 0xDD)
_METADATA = (*range(0xE1, 0xF0), 0xFE)
_LUMA_SAMPLING = (0x11, 0x21, 0x22)  # 4:4:4, 4:2:2 and 4:2:0


def strip_jpeg_metadata(content: bytes) -> bytes | None:
    """Return `content` without metadata segments, or None unless it is a strictly conforming 8-bit YCbCr JPEG."""
    if content[:2] != b"\xff\xd8":
        return None
    segments = [content[:2]]
    markers: list[int] = []
    offset = 2
    while content[offset : offset + 1] == b"\xff" and offset + 1 < len(content):
        marker = content[offset + 1]
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        if marker == _END:
            is_complete = sum(map(markers.count, _FRAMES)) == 1 and {0xC4, 0xDB, _SCAN} <= set(markers)
            return b"".join([*segments, b"\xff\xd9"]) if is_complete else None
        if marker == _SCAN and (next_marker := _MARKER.search(content, end)):
            end = next_marker.start()
        elif not _is_supported_segment(marker, content[offset + 4 : end]):
            return None
        if marker != _JFIF and marker not in _METADATA:
            segments.append(content[offset:end])
        markers.append(marker)
        offset = end
    return None


def _is_supported_segment(marker: int, body: bytes) -> bool:
    if marker in _FRAMES:
        has_ycbcr_components = body[6::3] == b"\1\2\3" and body[7::3][1:] == b"\x11\x11"
        return len(body) == 15 and body[0] == 8 and has_ycbcr_components and body[7] in _LUMA_SAMPLING
    if marker == _ADOBE:
        return body[-1:] == b"\1"  # YCbCr, which a decoder assumes without this marker too
    return marker in (_JFIF, *_TABLES, *_METADATA)
