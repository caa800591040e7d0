#!/bin/sh
set -eu
(cd ../python && sh setup.sh)
(cd ../e2b-base && sh setup.sh)
# Only jlink reads these.
rm -r /usr/lib/jvm/default-java/jmods

install -D -m 644 formats.py /etc/ipython/startup/e2b.py
install -m 644 e2b_charts.py /usr/lib/python3/dist-packages/e2b_charts.py

python3 -c 'import e2b_charts'
Rscript -e 'png(tempfile()); plot(1:2); invisible(dev.off())'
java --describe-module jdk.jshell >/dev/null
