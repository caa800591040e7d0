#!/bin/sh
# Starts the server of sudo.py when it is first wanted. Python's start would take CPU time from a new sandbox's first command.
LC_ALL=C mkfifo -m 622 /dev/sudo.wanted
read -r _ <>/dev/sudo.wanted
exec "${0%.sh}.py" --serve
