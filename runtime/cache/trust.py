"""Who may have written the cache. Its entries are code, so its writers can act as its readers."""

from __future__ import annotations

import grp
import os
import pwd
import stat

_ROOT = 0


def distrust(status: os.stat_result, administrator: int | None = None) -> str | None:
    """Why a file or folder is unsafe to load code from, if it is. `administrator` is a trusted owner."""
    if status.st_uid not in (os.geteuid(), _ROOT, administrator):
        return f"it belongs to another user (uid {status.st_uid})"
    if status.st_mode & stat.S_IWOTH:
        return "other users can write to it"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid, status.st_uid):
        return "other users in its group can write to it"
    return None


def _is_private_group(gid: int, uid: int) -> bool:
    """Many systems give each user a group of one, and a umask that lets that group write."""
    if gid == _ROOT:  # container platforms put every user in it
        return False
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(uid)
    except KeyError:
        return False
    return user.pw_gid == gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
