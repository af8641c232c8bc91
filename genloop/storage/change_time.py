"""A file's change time on Windows, where `os.stat` reports the creation time in its place."""

import ctypes
import sys
from ctypes import wintypes
from pathlib import Path

assert sys.platform == "win32"

_READ_ATTRIBUTES = 0x80  # an open with no other access disturbs nobody, and needs no right to the content
_SHARE_ALL = 7
_OPEN_EXISTING = 3
_FOLDERS_TOO = 0x02000000  # FILE_FLAG_BACKUP_SEMANTICS
_FILE_BASIC_INFO = 0
_INVALID = wintypes.HANDLE(-1).value


class _BasicInfo(ctypes.Structure):
    """FILE_BASIC_INFO. Times are in units of 100 ns since 1601."""

    _fields_ = (
        ("created", wintypes.LARGE_INTEGER),
        ("accessed", wintypes.LARGE_INTEGER),
        ("written", wintypes.LARGE_INTEGER),
        ("changed", wintypes.LARGE_INTEGER),
        ("attributes", wintypes.DWORD),
    )


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE


def change_time(path: Path) -> int:
    """When the file's content, dates or name last changed. It is 0 on a disk that does not keep it."""
    handle = _kernel.CreateFileW(str(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None)
    if handle == _INVALID:
        raise ctypes.WinError(ctypes.get_last_error())
    handle = wintypes.HANDLE(handle)
    info = _BasicInfo()
    try:
        _kernel.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info))
    finally:
        _kernel.CloseHandle(handle)
    return int(info.changed)
