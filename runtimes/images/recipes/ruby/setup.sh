#!/bin/sh
set -eu
# What was printed before a timeout would otherwise die in the buffer.
echo 'STDOUT.sync = true' >/usr/local/lib/unbuffered.rb
echo 'gem: --no-document' >/etc/gemrc

# As it starts, Debian's Ruby writes to every page of the stack that it may have, which in a sandbox is all of the memory.
ruby=$(readlink -f /usr/bin/ruby)
mkdir -p /usr/libexec
dpkg-divert --quiet --local --rename --divert /usr/libexec/ruby "$ruby"
cat >"$ruby" <<'END'
#!/bin/sh
ulimit -S -s 8192 2>/dev/null
exec /usr/libexec/ruby "$@"
END
chmod +x "$ruby"

echo "stage: checking"
ruby -e 'require "json"; require "minitest"; require "openssl"'
bundle --version
