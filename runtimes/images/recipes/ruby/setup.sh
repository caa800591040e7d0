#!/bin/sh
set -eu
# What was printed before a timeout would otherwise die in the buffer.
echo 'STDOUT.sync = true' >/usr/local/lib/unbuffered.rb
echo 'gem: --no-document' >/etc/gemrc

echo "stage: checking"
ruby -e 'require "json"; require "minitest"; require "openssl"'
bundle --version
