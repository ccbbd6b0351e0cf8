"""Regular expressions for the formats of strings."""

_HEX, _ALPHANUMERIC = "[0-9a-fA-F]", "[a-zA-Z0-9]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = f"{_ALPHANUMERIC}([a-zA-Z0-9-]{{0,61}}{_ALPHANUMERIC})?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_ATOM = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"


def _groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _units(letters: str) -> str:
    """A duration's units, from any one of them down, with none skipped."""
    spans = (letters[start:end] for start in range(3) for end in range(start + 1, 4))
    return f"({'|'.join(''.join(f'[0-9]+{unit}' for unit in span) for span in spans)})"


def _uri_text(signs: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={signs}-]|%{_HEX}{{2}})"


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORTENED})"
_AUTHORITY = rf"({_uri_text(':')}*@)?(\[{_IPV6}\]|{_uri_text('')}*)(:[0-9]*)?"
_SEGMENT, _QUERY = _uri_text(":@"), _uri_text(r":@\/?")
_PATH = rf"(\/{_SEGMENT}*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(\/\/{_AUTHORITY}{_PATH}|\/?({_SEGMENT}+{_PATH})?)"
    rf"(\?{_QUERY}*)?(#{_QUERY}*)?",
}
"""The same ones that llguidance enforces in JSON."""
