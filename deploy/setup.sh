#!/usr/bin/env bash
# Installs what Sandpit needs on Debian or Ubuntu, and nothing that is there already.
set -euo pipefail

usage() {
	cat <<'END'
Usage: deploy/setup.sh [--yes] [SET...] [-- COMMAND...]

Sets:
  build    Go and git
  run      build, Docker, Postgres's binaries, the tools that make images, and runsc if it can be had (the default)
  gvisor   runsc, also registered with the Docker daemon
  lint     build, and the linters
  test     run, gvisor, and all that the tests and benchmarks use

It lists what it will do first, and asks at a terminal unless --yes is given.
COMMAND then runs with the new tools on PATH, and with access to Docker even before the next login.
END
}

readonly go_version=1.26.8 lint_version=2.15.0
# Under older releases of runsc, ls -l and stat fail.
readonly oldest_runsc=20240729
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
readonly root tools=$root/.tools
readonly daemon_json=${DOCKER_DAEMON_JSON:-/etc/docker/daemon.json}
readonly docker_pid_file=${DOCKER_PID_FILE:-/var/run/docker.pid}
readonly local_bin=${LOCAL_BIN:-/usr/local/bin}
export PATH=$tools/go/bin:$tools/bin:$PATH:/usr/local/go/bin:/usr/sbin:/sbin

packages=() # to install; "a|b" is the first of those that the distribution has
unpacked=() # "program=packages": programs whose package would also start a server
steps=()    # functions to call after that
notes=()    # what the steps will do
needs_runsc= # set if the set-up fails without it

die() { echo "setup: $*" >&2 && exit 1; }
have() { command -v "$1" >/dev/null; }
installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
listed() { [[ " ${*:2} " == *" $1 "* ]]; }
want() { listed "$1" "${packages[@]}" || packages+=("$1"); }
program() { have "$1" || want "${2:-$1}"; }
library() { for name; do installed "$name" || want "$name"; done; }
step() { listed "$1" "${steps[@]}" || { steps+=("$1") && notes+=("$2"); }; }
apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@"; }

as_root() {
	((EUID == 0)) || have sudo || die "this needs root, and there is no sudo; run deploy/setup.sh as root"
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# ---- What is missing ----

go_is_recent() {
	local needed found
	needed=$(awk '$1 == "go" { print $2 }' "$root/go.mod")
	found=$(cd / && GOTOOLCHAIN=local go env GOVERSION 2>/dev/null) || return 1
	printf '%s\n' "$needed" "${found#go}" | sort --check=quiet --version-sort
}

# daemon_address follows DOCKER_HOST and Docker's contexts, as Sandpit does. It is empty for a context that is not there.
daemon_address() {
	if have docker; then docker context inspect --format '{{.Endpoints.docker.Host}}' || true; else echo "${DOCKER_HOST:-unix:///run/docker.sock}"; fi
}
is_system_daemon() { [[ $1 =~ ^unix://(/var)?/run/docker.sock$ ]]; }

# docker_info asks as root if we are not yet allowed to. Root has contexts of its own, so it is told the address.
# Some releases of docker info succeed even when they are refused, so docker version decides.
docker_info() {
	if docker version >/dev/null; then docker info --format "$1"; else as_root docker --host "$(daemon_address)" info --format "$1"; fi 2>/dev/null
}
docker_is_up() { [[ -n $(docker_info '{{.ServerVersion}}') ]]; }
# A build with no date in its version is taken to be recent.
runsc_is_recent() { [[ $("$1" --version 2>/dev/null) =~ version\ (.*(20[0-9]{6}))? ]] && ((${BASH_REMATCH[2]:-oldest_runsc} >= oldest_runsc)); }

# runsc_is_registered COMMAND... has that command ask the daemon.
runsc_is_registered() {
	local path
	# One that is registered by its runtimeType has no path: containerd's shim finds the program.
	# shellcheck disable=SC2016 # these are the template's variables
	path=$("$@" '{{range $name, $it := .Runtimes}}{{if eq $name "runsc"}}{{or $it.Path "shim"}}{{end}}{{end}}' 2>/dev/null) || return 1
	[[ -n $path ]] && { [[ $path == shim || $(daemon_address) != unix:* ]] || runsc_is_recent "$path"; }
}

plan_build() {
	[[ -e $root/go.mod ]] || return 0 # an archive has nothing to build
	program git
	program make
	library ca-certificates
	go_is_recent && return
	program curl
	step install_go "download Go $go_version into .tools/go"
}

plan_docker() {
	program docker 'docker-cli|docker.io'
	docker version >/dev/null 2>&1 && return
	local address
	address=$(daemon_address)
	is_system_daemon "$address" ||
		die "no Docker daemon answers at ${address:-the current context}; start it, or unset DOCKER_HOST and DOCKER_CONTEXT and run: docker context use default"
	if ((EUID != 0)); then
		# shellcheck disable=SC2046 # one word for each group
		listed docker $(id -nG "$(id -un)") || step join_docker_group "add $(id -un) to the group docker, whose members are as good as root"
		listed join_docker_group "${steps[@]}" || ! sg docker -c 'docker version' >/dev/null 2>&1 || return 0
	fi
	program dockerd docker.io
	step start_docker "start the Docker daemon, unless it is running"
}

plan_runsc() { runsc_is_recent runsc || step obtain_runsc "copy runsc from Debian 13's package to $local_bin"; }

plan_run() {
	plan_build
	plan_docker
	have initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || want postgresql
	program mmdebstrap
	((EUID == 0)) || program newuidmap uidmap
	runsc_is_recent "$local_bin/runsc" || runsc_is_registered docker info --format || plan_runsc
}

plan_gvisor() {
	plan_docker
	runsc_is_registered docker info --format && return
	local address
	address=$(daemon_address)
	is_system_daemon "$address" || [[ $address == unix:* && -n ${DOCKER_DAEMON_JSON:-} ]] ||
		die "the Docker daemon at $address has no recent runsc, and is not the one that $daemon_json is for; register runsc where it runs"
	needs_runsc=1
	plan_runsc
	program jq
	step register_runsc "set the runtime runsc in $daemon_json, on the platform that suits this host, and have the daemon reload it (containers keep running)"
}

plan_lint() {
	plan_build
	program shellcheck
	program flake8
	program mypy
	library python3-httpx # the Python client imports it
	[[ $(golangci-lint version --short 2>/dev/null) == "$lint_version" ]] ||
		step install_golangci_lint "build golangci-lint $lint_version into .tools/bin"
}

plan_test() {
	plan_run
	plan_gvisor
	program gcc # for the race detector
	program jq
	program curl
	program mypy
	library python3-httpx # the Python client imports it
	program xz xz-utils
	program debugfs e2fsprogs
	program systemd-analyze systemd
	have chromium || have chromium-browser || want 'chromium|chromium-browser'
	docker compose version >/dev/null 2>&1 || program docker-compose 'docker-compose-v2|docker-compose'
	program qemu-system-x86_64 qemu-system-x86
	library libc6-dev debian-archive-keyring busybox-static python3 python3-pip python3-setuptools python3-venv python3-wheel
	have promtool || unpacked+=('promtool=promtool|prometheus')
	have nats-server || unpacked+=('nats-server=nats-server')
	have pgbouncer || unpacked+=('pgbouncer=pgbouncer')
}

# ---- Doing it ----

offered() {
	local name
	for name in ${1//|/ }; do
		[[ $(LC_ALL=C apt-cache -o Dir::Cache::pkgcache="$scratch/index" policy "$name") =~ Candidate:\ [0-9] ]] && echo "$name" && return
	done
	die "this distribution has no package ${1//|/ or }; install that some other way, then run this again"
}

install_packages() {
	local choice names=() status=0 no_cluster=/etc/postgresql-common/createcluster.d/sandpit-setup.conf
	for choice in "${packages[@]}"; do names+=("$(offered "$choice")"); done
	if listed postgresql "${names[@]}"; then
		# Only the binaries are wanted, not a server on port 5432.
		echo 'create_main_cluster = false' | as_root install -D -m 644 /dev/stdin "$no_cluster"
	fi
	apt_get install --yes --no-install-recommends "${names[@]}" >/dev/null || status=$?
	[[ ! -e $no_cluster ]] || as_root rm "$no_cluster"
	((status == 0)) || die "apt-get could not install ${names[*]}"
}

# unpack_program PROGRAM PACKAGE [APT-OPTION...] installs one program, and the libraries that its package needs.
unpack_program() {
	local dir libraries
	dir=$(mktemp -d -p "$scratch")
	(cd "$dir" && apt-get -qq -o APT::Sandbox::User=root "${@:3}" download "$2" && dpkg-deb --extract ./*.deb .)
	libraries=$(dpkg-deb --field "$dir"/*.deb Depends | tr , '\n' | sed -n '/^ *lib/p' | paste -sd,)
	[[ -z $libraries ]] || apt_get satisfy --yes --no-install-recommends "$libraries" >/dev/null || die "apt-get could not install $libraries"
	as_root install -m 755 "$dir"/usr/*bin/"$1" "$local_bin/"
	hash -r
}

# The program is static, so it suits any release. apt gets a state of its own, and the machine's sources stay as they are.
install_runsc() {
	local mirror options=(-o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
		-o Dir::Etc::Trusted=/dev/null -o Dir::Etc::TrustedParts="$root/runtimes/images/keys"
		-o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" -o Acquire::Languages=none)
	# shellcheck disable=SC2016 # apt fills it in
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
	mkdir -p "$scratch/lists/partial" "$scratch/cache"
	echo "deb ${mirror:-http://deb.debian.org/debian} trixie main" >"$scratch/sources.list"
	# It warns of each signature by a key that we do not carry, though one good signature is enough.
	apt-get -qq -o APT::Sandbox::User=root "${options[@]}" update >"$scratch/update.log" 2>&1 || die "$(<"$scratch/update.log")"
	unpack_program runsc runsc "${options[@]}"
}

without_runsc() { echo "setup: going on without runsc, so jobs will run under the docker runtime and share this host's kernel"; }

obtain_runsc() {
	if [[ -n $needs_runsc ]]; then
		install_runsc
	elif ! (install_runsc) || ! runsc_is_recent "$local_bin/runsc"; then
		without_runsc
	fi
}

install_go() {
	local url sum
	url=${GO_DOWNLOADS:-https://dl.google.com/go}/go$go_version.linux-$(dpkg --print-architecture).tar.gz
	curl -fsSL --retry 3 -o "$scratch/go.tar.gz" "$url" || die "could not download $url; install Go $go_version or later"
	sum=$(curl -fsSL --retry 3 "$url.sha256")
	sha256sum --check --status <<<"$sum  $scratch/go.tar.gz" || die "$url does not match its checksum"
	tar -C "$scratch" -xzf "$scratch/go.tar.gz"
	mkdir -p "$tools"
	rm -rf "$tools/go"
	mv "$scratch/go" "$tools/go"
	hash -r
}

install_golangci_lint() {
	# Debug information and inlining are a good part of the time that this takes.
	GOBIN=$tools/bin CGO_ENABLED=0 go install -trimpath -ldflags=-s -gcflags='all=-dwarf=false -l' -gcflags=std=-dwarf=false \
		"github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$lint_version"
}

join_docker_group() { as_root groupadd --force --system docker && as_root usermod --append --groups docker "$(id -un)"; }

await() {
	local deadline=$((SECONDS + 60))
	until "$@"; do
		((SECONDS < deadline)) || return 1
		sleep 0.2
	done
}

start_docker() {
	docker_is_up && return
	if [[ -d /run/systemd/system ]]; then
		as_root systemctl start docker
		await docker_is_up || die "the Docker daemon did not start; see: journalctl -u docker"
	else
		as_root sh -c 'setsid dockerd >>/var/log/dockerd.log 2>&1 </dev/null &'
		await docker_is_up || die "the Docker daemon did not start; see /var/log/dockerd.log"
	fi
}

# runsc_trial PATH PLATFORM gives the milliseconds that a sandbox takes to start and run 30 small programs.
runsc_trial() {
	local began
	began=$(date +%s%3N)
	# shellcheck disable=SC2016 # the sandbox's shell expands it
	as_root timeout 60 "$1" --network=none --platform="$2" 'do' sh -c 'for _ in $(seq 30); do env true & wait; done' &>/dev/null || return
	echo $(($(date +%s%3N) - began))
}

# Under virtualization in software, gVisor's default platform starts processes at half the speed of its older one.
ptrace_is_much_faster() {
	local usual older
	usual=$(runsc_trial "$1" systrap) && older=$(runsc_trial "$1" ptrace) && ((older * 4 < usual * 3))
}

# Docker refuses an entry that has both a runtimeType and a path or arguments, so such an entry stays as it is.
# shellcheck disable=SC2016 # these are jq's variables
readonly add_runsc='if length > 1 then error("it has several values") else .[0] // {} end
	| .runtimes.runsc |= if .runtimeType then . else {runtimeArgs: ($arguments / " ")} + . + {path: $path} end'

register_runsc() {
	runsc_is_registered docker_info && return
	# With --network=none a sandbox starts sooner, as Docker need not set a network up for it.
	local path=$local_bin/runsc arguments=--network=none pid copy=
	! runsc_is_recent runsc || path=$(command -v runsc)
	! ptrace_is_much_faster "$path" || arguments+=' --platform=ptrace'
	{ ! as_root test -e "$daemon_json" || as_root cat "$daemon_json"; } |
		jq --slurp --arg path "$path" --arg arguments "$arguments" "$add_runsc" >"$scratch/daemon.json" ||
		die "$daemon_json is not a JSON object; mend it, then run this again"
	pid=$(as_root cat "$docker_pid_file") || die "the Docker daemon is not on this host; register runsc where it runs"
	as_root mkdir -p "$(dirname "$daemon_json")"
	if as_root test -e "$daemon_json"; then
		copy=$daemon_json.before-sandpit
		as_root cp --preserve --backup=numbered "$daemon_json" "$copy"
		echo "setup: $copy is a copy of the file as it was"
	fi
	# cp keeps the mode and owner of a file that is there.
	as_root cp "$scratch/daemon.json" "$daemon_json" && as_root kill -HUP "$pid" && await runsc_is_registered docker_info && return
	# A file that the daemon refuses now would keep it from starting next time.
	if [[ -n $copy ]]; then as_root cp "$copy" "$daemon_json"; else as_root rm -f "$daemon_json"; fi
	die "the Docker daemon did not take runsc from $daemon_json, so that is as it was; see the daemon's log"
}

has_work() { ((${#packages[@]} + ${#unpacked[@]} + ${#steps[@]} > 0)); }

announce() {
	local entry answer
	echo "setup: about to"
	((${#packages[@]} == 0)) || echo "  - install with apt-get: ${packages[*]}"
	for entry in "${unpacked[@]}"; do echo "  - copy ${entry%%=*} from its package to $local_bin"; done
	for entry in "${notes[@]}"; do echo "  - $entry"; done
	[[ -t 0 && -z $yes ]] || return 0
	read -r -p "Go ahead? [y/N] " answer || true
	[[ ${answer,,} != y && ${answer,,} != yes ]] || return 0
	[[ ${packages[*]}${unpacked[*]}${steps[*]}$needs_runsc == obtain_runsc ]] || die "nothing was changed"
	without_runsc
	steps=()
}

apply() (
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	if ((${#packages[@]} + ${#unpacked[@]} > 0)); then
		# One source that is out of reach fails the update, though the others may have all we need.
		apt_get update || true
	fi
	((${#packages[@]} == 0)) || install_packages
	for entry in "${unpacked[@]}"; do
		name=$(offered "${entry#*=}")
		unpack_program "${entry%%=*}" "$name"
	done
	for entry in "${steps[@]}"; do "$entry"; done
	echo "setup: done"
)

yes='' sets=()
while (($#)); do
	case $1 in
	--yes | -y) yes=1 ;;
	--help | -h) usage && exit ;;
	build | run | gvisor | lint | test) sets+=("$1") ;;
	--) shift && break ;;
	*) die "unknown argument $1; the sets are build, run, gvisor, lint and test" ;;
	esac
	shift
done
if have apt-get; then
	for set in "${sets[@]:-run}"; do "plan_$set"; done
else
	echo "setup: skipped, as this is not Debian or Ubuntu; docs/development.md lists what to install" >&2
fi
if has_work; then announce >&2; fi
if has_work; then apply >&2; fi

(($#)) || exit 0
hash -r
# shellcheck disable=SC2046 # one word for each group
if ! listed docker $(id -nG) && listed docker $(id -nG "$(id -un)" 2>/dev/null); then
	# sg makes docker the primary group, and newuidmap, which image builds use, refuses that. A second sg puts ours back,
	# but only some versions of it then keep the first. sudo always sets the groups that a new login would have.
	if listed docker $(sg docker -c "sg $(id -gn) -c 'id -nG'" 2>/dev/null); then
		SETUP_COMMAND="PATH=${PATH@Q} exec ${*@Q}" exec sg docker -c "exec sg $(id -gn) -c \"\$SETUP_COMMAND\""
	fi
	exec sudo --preserve-env --user "$(id -un)" env PATH="$PATH" "$@"
fi
exec "$@"
