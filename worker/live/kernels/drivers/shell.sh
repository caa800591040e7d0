#!/bin/bash
# A lasting shell. This process is only its keeper: it starts the shell, which takes its commands from stdin.
# The shell saves its state after each cell and as it exits, and the keeper then starts another from that.
#
# Outside a cell, the output is at descriptors 61 and 62, so that set -x shows nothing of this.
# A cell may define functions with any name, hence builtin. This file must be ASCII, as its length is read in characters.
# shellcheck disable=SC2154,SC2163 # the state sets the token, and names come as arguments

# __sandpit_start runs in each new shell, once that has read the state.
__sandpit_start() {
	builtin trap '{ __sandpit_exit; } >/dev/null 2>&1' EXIT
	__sandpit_flags=${__sandpit_flags//e/} __sandpit_running='' __sandpit_cpu_before=0 RANDOM=$((SRANDOM + $$))
	__sandpit_cpu "$PPID"
	__sandpit_cpu_before=$__sandpit_ms
}

__sandpit_cpu() {
	IFS=' ' builtin read -r -a __sandpit_stat <"/proc/$1/stat"
	__sandpit_ms=$((__sandpit_cpu_before + 10 * (__sandpit_stat[13] + __sandpit_stat[14] + __sandpit_stat[15] + __sandpit_stat[16])))
}

__sandpit_hello() {
	__sandpit_cpu $$
	builtin set -- "$1" /proc/[0-9]*
	builtin local IFS=' '
	builtin printf '\036%sB{"id":"%s"}\n' "$__sandpit_token" "$1" >&62
	builtin printf '\036%sB{"id":"%s","count":%d,"pid":%d,"cpu_ms":%d,"before":"%s"}\n' \
		"$__sandpit_token" "$1" $((__sandpit_count + 1)) $$ "$__sandpit_ms" "${*//\/proc\//}" >&61
}

# __sandpit_read takes a call of __sandpit_prepare from stdin.
__sandpit_read() {
	LC_ALL=C builtin read -r -N "$1" __sandpit_code && builtin eval "$__sandpit_code"
}

# __sandpit_prepare takes the code, the folder, stdin, a seed, and then each variable's name and value.
__sandpit_prepare() {
	if [[ $2 ]] && ! builtin cd -- "$2"; then
		__sandpit_refused='no such folder, or no right to enter it'
		return 1
	fi
	__sandpit_code=$'{ __sandpit_resume && :; } >/dev/null 2>&1\n'$1 __sandpit_stdin=$3
	if (($4)); then RANDOM=$4; fi
	builtin shift 4
	while (($#)); do
		__sandpit_lent+=("$1" "$2" "${!1+set}" "${!1-}" "${!1+${!1@a}}")
		builtin export "$1=$2"
		builtin shift 2
	done
	# Too many arguments make Bash give up all that it is running, and read its next command.
	builtin trap '{ [[ -z $__sandpit_running ]] || builtin shift 0 0; } >/dev/null 2>&1' INT
	__sandpit_running=1
}

# __sandpit_resume gives a cell the options and the $? that the last one left.
__sandpit_resume() {
	[[ -z $__sandpit_flags ]] || builtin set "-$__sandpit_flags"
	return "$__sandpit_status"
}

# __sandpit_settle switches off the options that would disturb these functions, and takes back the variables that the cell has not changed.
__sandpit_settle() {
	builtin set +aefuvx -- "$-"
	[[ $__sandpit_running ]] || return 0
	__sandpit_running='' __sandpit_flags=${1//[^aefuvx]/}
	builtin set -- "${__sandpit_lent[@]}"
	while (($#)); do
		if [[ ${!1-} != "$2" ]]; then
			:
		elif [[ -z $3 ]]; then
			builtin unset -v "$1"
		else
			builtin export "$1=$4"
			[[ $5 == *x* ]] || builtin export -n "$1"
		fi
		builtin shift 5
	done
	__sandpit_lent=() __sandpit_code=
}

__sandpit_finish() {
	__sandpit_settle
	if [[ -z $__sandpit_refused ]]; then __sandpit_status=$1 __sandpit_count=$((__sandpit_count + 1)); fi
	__sandpit_cpu $$
	builtin printf '\036%sE\n' "$__sandpit_token" >&62
	builtin printf '\036%sE{"exit":%d,"cpu_ms":%d,"refused":"%s"}\n' "$__sandpit_token" "$1" "$__sandpit_ms" "$__sandpit_refused" >&61
	__sandpit_refused=
	__sandpit_save
}

__sandpit_exit() {
	__sandpit_settle
	__sandpit_save
}

__sandpit_save() {
	{
		builtin printf 'shopt -s extglob; cd -- %q\n' "$PWD"
		builtin umask -p
		builtin declare -p
		builtin declare -f
		builtin alias -p
		builtin printf 'builtin shopt -u extglob; builtin shopt -s %s; builtin shopt -so %s # whole\n' "${BASHOPTS//:/ }" "${SHELLOPTS//:/ }"
	} >|"/proc/$PPID/fd/63"
}

keep() {
	local file=/dev/shm/.shell-$1 status next
	{ exec 63>"$file"; } || exit
	command -p rm -f "$file"
	file=/proc/$$/fd/63
	exec 61>&1 62>&2 >/dev/null 2>&1
	trap : HUP INT QUIT TERM USR1 USR2
	{
		for next in start cpu hello read prepare resume settle finish exit save; do
			declare -f "__sandpit_$next"
			echo "readonly -f __sandpit_$next"
		done
		echo "__sandpit_token=$1 __sandpit_status=0; shopt -s expand_aliases; unset BASH_ENV; __sandpit_start; __sandpit_save"
	} >"$file"
	while :; do
		(BASH_ENV=$file exec -a bash "$BASH" -s 63>&-)
		status=$?
		read -r next
		[[ $next =~ ^__sandpit_(finish|hello) && $(<"$file") == *' # whole' ]] || exit "$status"
		printf '%s\n' "builtin unset BASH_ENV; __sandpit_start; (builtin exit $status)" "$next" >>"$file"
		# shellcheck disable=SC2046 # one word for each variable, as the state now has them all
		export -n $(compgen -e)
	done
}

keep "$1"
