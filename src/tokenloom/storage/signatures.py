"""Tells the part of a web URL that says which file is meant from the signature that grants access to it."""

import re
from urllib.parse import parse_qsl, urlsplit

from tokenloom.storage.urls import shown

# For each scheme: the parameters by which it is known, and all that belong to it.
_SCHEMES = [
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    ({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-.*"),
    ({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy"),
    ({"sig", "sv"}, r"sig|s[eiprstv]|spr|sip|srt|ses|sdd|scid|s[au]oid|sk(oid|tid|[tesv])"),
]
# These often change from run to run, so they must not decide the order of files. Saved states depend on this list.
_UNORDERED = re.compile(
    r"(?i)x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|(access_)?token|api_?key|sig|se|st|sp|sv|sr|spr|sk(oid|tid|t|e|s|v)"
)


def without_signature(url: str) -> str:
    """Text that is equal for two URLs only if they mean one file, and by which files are sorted. It may hold a secret.

    Only a whole signature of a known scheme is left out. A lone `token`, or the user's name, may select the file.
    """
    parts = urlsplit(url)
    query = parse_qsl(parts.query, keep_blank_values=True)
    names = {name.lower() for name, _ in query}
    for marks, members in _SCHEMES:
        if marks <= names:
            query = [(name, value) for name, value in query if not re.fullmatch(members, name.lower())]
    ordering = [(name, value) for name, value in query if not _UNORDERED.fullmatch(name)]
    place = f"{shown(url)}?{ordering}" if ordering else shown(url)
    return f"{place}\0{parts.username} {query}"
