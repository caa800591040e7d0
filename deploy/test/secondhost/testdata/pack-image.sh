#!/usr/bin/env bash
# Runs in the default image of Python, and writes the part of it that the test's jobs need as a tar archive.
# Unpacking whole images would be the emulated host's longest task.
set -euo pipefail
cd /
python=$(echo usr/lib/python3.*)
programs=(usr/bin/{bash,cat,dash,env,grep,head,python3*,sed,seq,sleep,stat,tail,wc})
native=("$python"/lib-dynload/{_ctypes,resource}.*)
# A library is found by a link, so both are needed.
libraries=$(ldd "${programs[@]}" "${native[@]}" | grep -o '/lib[^ :]*\.so[^ :]* ' | sort -u | while read -r library; do
	echo "/usr$library"
	realpath "$library"
done)
{
	ls -d bin lib lib64 usr usr/bin usr/lib caches tmp workspace "${programs[@]}" "${native[@]}" "$python"
	find etc usr/lib/locale/C.utf8 "$python"/encodings
	ls "$python"/{os,sitecustomize}.py "$python"/__pycache__/sitecustomize.*
	echo "$libraries"
} | sed 's|^/||' | sort -u | tar --create --no-recursion --files-from=-
