#!/usr/bin/env bash
# Makes images that stand in for the stock ones where no registry can be reached, out of the Debian packages on this
# machine (deploy/setup.sh test installs them). Prints the settings that select them, as lines for .env.
#
#   deploy/compose/make-env.sh && deploy/compose/stand-ins.sh >>.env && . ./.env
#   make build && bin/sandpit images
#   docker build -t sandpit:local -f deploy/Dockerfile --build-arg PACKAGES= \
#       --build-arg GO_IMAGE=$SANDPIT_BASE_IMAGE --build-arg BASE_IMAGE=$SANDPIT_BASE_IMAGE bin
#   docker compose up --detach --scale worker=3
#
# Such a worker cannot build sandbox images, which is why the host does. Debian 12's NATS, 2.9, cannot sync on every write.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
postgres_dir=$(find /usr/lib/postgresql -path '*/bin/initdb' -printf '%h\n' | sort --version-sort | tail -n 1)
postgres_dir=${postgres_dir%/bin}
nats_server=$(command -v nats-server)
tag=$(cat "$here"/stand-in* "$postgres_dir/bin/postgres" "$nats_server" | sha256sum | cut -c 1-12)

# copy puts files at their own paths in the image, with the libraries that they load.
copy() {
	local libraries
	mapfile -t libraries < <(ldd "$@" 2>/dev/null | grep -oP '/\S+(?= \(0x)' | sort -u)
	tar --create --dereference --absolute-names "$@" "${libraries[@]}" | tar --extract -C "$root" --transform 's,^/,,' --absolute-names
}

fill_base() {
	mkdir -p "$root"/{bin,etc,root,usr/local/bin}
	mkdir -m 1777 "$root/tmp"
	install -D /bin/busybox "$root$(readlink -f /bin/busybox)" # The links lead there.
	/bin/busybox --install -s "$root/bin"
	printf '%s\n' 'root:x:0:0::/root:/bin/sh' 'postgres:x:999:999::/:/bin/sh' >"$root/etc/passwd"
	printf '%s\n' 'root:x:0:' 'postgres:x:999:' >"$root/etc/group"
}

fill_nats() {
	fill_base
	copy "$nats_server"
	mv "$root$nats_server" "$root/bin/packaged-nats-server"
	install -m 755 "$here/stand-in-nats.sh" "$root/usr/local/bin/nats-server"
}

fill_postgres() {
	fill_base
	copy "$postgres_dir"/bin/{initdb,postgres,pg_isready} "$postgres_dir"/lib/{plpgsql,dict_snowball}.so \
		"${postgres_dir/lib/share}" /usr/share/zoneinfo/UTC
	install -m 755 "$here/stand-in-postgres.sh" "$root/usr/local/bin/docker-entrypoint.sh"
}

# image SETTING NAME [CHANGE...] makes the image unless it is there.
image() {
	local ref=sandpit-stand-in/$2:$tag root
	if ! docker image inspect "$ref" >/dev/null 2>&1; then
		root=$scratch/$2
		"fill_$2"
		tar -C "$root" --owner=0 --group=0 -c . |
			docker import --change "ENV PATH=/usr/local/bin:/bin:$postgres_dir/bin" "${@:3}" - "$ref" >/dev/null
	fi
	echo "$1=$ref"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
umask 022
# Two callers at once would each import the same image.
exec 9<"${BASH_SOURCE[0]}"
flock 9
image SANDPIT_BASE_IMAGE base
image SANDPIT_NATS_IMAGE nats
image SANDPIT_POSTGRES_IMAGE postgres --change 'ENTRYPOINT ["docker-entrypoint.sh"]' --change 'CMD ["postgres"]' \
	--change 'ENV PGDATA=/var/lib/postgresql/data'
