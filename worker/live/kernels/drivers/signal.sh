#!/bin/sh
# Sends the signal $2 to the interpreter $1, and $3 to the processes of its cell. $4 lists those from before the cell.
# It starts no process, as there may be no room for one.
interpreter=$1 before=" $4 $$ "
exec 2>/dev/null

# The guest marks a command's processes with this limit, which tells whose an orphan is.
read_mark() {
	while read -r mark; do
		case $mark in 'Max resident set'*) return ;; esac
	done <"/proc/$1/limits"
}
read_mark "$interpreter"
ours=${mark:-none}

# A process is the cell's if it is new, as are all between it and the interpreter, or the guest.
is_the_cells() {
	case $before in *" $1 "*) return 1 ;; esac
	read -r stat <"/proc/$1/stat" || return 1
	stat=${stat##*) }
	case $stat in Z*) return 1 ;; esac
	stat=${stat#* }
	case ${stat%% *} in
	"$interpreter") ;;
	"$PPID") read_mark "$1" && [ "$mark" = "$ours" ] ;;
	*) is_the_cells "${stat%% *}" ;;
	esac
}

find_all() {
	found=
	for path in /proc/[0-9]*; do
		if is_the_cells "${path#/proc/}"; then found="$found ${path#/proc/}"; fi
	done
}

find_all
kill -s "$2" "$interpreter"
# A process may fork before it is killed.
for _ in 1 2 3 4 5 6 7 8; do
	# shellcheck disable=SC2086 # one word for each process
	if [ -n "$found" ]; then kill -s "$3" $found; fi
	if [ -z "$found" ] || [ "$3" != KILL ]; then break; fi
	find_all
done
exit 0
