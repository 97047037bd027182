"""The values of `format` that are enforced, as regexes for a whole string."""

_YEAR = "(?:[0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"  # Few readers take leap seconds.
# pydantic writes durations such as -PT1H0.5S, and `jsonschema` accepts them. RFC 3339's grammar has
# no sign, no fraction and no gap between units, and would force that one to another length.
_SECONDS = r"[0-9]+(?:\.[0-9]+)?S"
_HOURS = f"T(?:[0-9]+H(?:[0-9]+M)?(?:{_SECONDS})?|[0-9]+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_BASE64 = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    forms = [f"(?:{group}:){{6}}{last_two}"]
    for after in range(8):  # How many groups follow "::".
        head = f"(?:(?:{group}:){{0,{6 - after}}}{group})?" if after < 7 else ""
        tail = group * after if after < 2 else f"(?:{group}:){{{after - 2}}}{last_two}"
        forms.append(f"{head}::{tail}")
    return f"(?:{'|'.join(forms)})"


def _uri(letters: str, relative: bool) -> str:
    """By RFC 3986, with `letters` unreserved too."""

    def character(more: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}{letters}-]|%{_HEX}{{2}})"

    host = rf"(?:\[{_ipv6()}\]|{character('')}*)"
    segments = f"(?:/{character(':@')}*)*"
    authority = f"//(?:{character(':')}*@)?{host}(?::[0-9]*)?{segments}"
    rootless = f"{character(':@')}+{segments}"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?(?:{rootless})?)"
    if relative:
        start += f"|{authority}|/(?:{rootless})?|(?:{character('@')}+{segments})?"
    return rf"(?:{start})(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_BEYOND_ASCII = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "".join(
    f"{chr(plane << 16)}-{chr(plane << 16 | 0xFFFD)}" for plane in range(1, 14)
)

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"-?P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOST}|\[{_IPV4}\])",
    "hostname": f"(?=.{{1,253}}$){_HOST}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_BEYOND_ASCII, relative=False),
    "iri-reference": _uri(_BEYOND_ASCII, relative=True),
    "uuid": _uuid(),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    # pydantic's and OpenAPI's.
    **{f"uuid{version}": _uuid(version, variant="[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "base64": _BASE64,
    "byte": _BASE64,
}
# The standard's others, which only the validator knows.
VALIDATED_FORMATS = ("regex", "idn-email", "idn-hostname", "uri-template")
