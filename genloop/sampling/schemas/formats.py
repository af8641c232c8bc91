"""Patterns for the formats in which llguidance allows too much: 29 February of any year, the year 0, a second 60."""

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?"
ZONE = "([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"

PATTERNS = {"date": f"^{DATE}$", "time": f"^{TIME}{ZONE}$", "date-time": f"^{DATE}[tT]{TIME}{ZONE}$"}
SUPPORTED = (*PATTERNS, "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
