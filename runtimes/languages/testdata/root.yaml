# Jobs that change a default image, as a template does. The form is that of toolchains.yaml.

- name: sudo and apt install through the proxy, and git works in another user's folder
  job:
    language: bash
    writable_root: true
    env: {http_proxy: "http://127.0.0.1:3128"}
    files:
      - {path: six/DEBIAN/control, content: "Package: six\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\nDepends: git, libc6 (>= 2.36)\n"}
      - {path: six/DEBIAN/postinst, executable: true, content: "#!/bin/sh -e\nuseradd six\nupdate-alternatives --quiet --install /usr/bin/six six /opt/six 1\n"}
      - {path: six/opt/six, executable: true, content: "#!/bin/sh\necho 6\n"}
      - path: proxy.pl
        content: |
          use IO::Socket::INET;
          my $proxy = IO::Socket::INET->new(LocalAddr => '127.0.0.1:3128', Listen => 9);
          fork and exit;
          while (my $client = $proxy->accept) {
            my ($name) = <$client> =~ m{^GET http://\S*/(\S+)};
            1 while <$client> =~ /\S/;
            my ($status, $body) = -f $name ? (200, scalar `cat $name`) : (404, '');
            print $client "HTTP/1.0 $status -\r\nConnection: close\r\nContent-Length: ", length $body, "\r\n\r\n", $body;
          }
    code: |
      set -e
      dpkg-deb --root-owner-group -Znone --build six six.deb >/dev/null
      (cat six/DEBIAN/control; printf 'Filename: six.deb\nSize: %s\nSHA256: %.64s\n' $(wc -c <six.deb) "$(sha256sum six.deb)") >Packages
      perl proxy.pl >/dev/null 2>&1
      sudo sh -ec '
        printf "Types: deb\nURIs: http://127.0.0.1:1\nSuites: ./\nTrusted: yes\n" >/etc/apt/sources.list.d/debian.sources
        apt-get -qq update && apt-get -qq install six >/dev/null
        git init -q /srv && git -C /srv commit -q --allow-empty -m first'
      six; git -C /srv log --format=%s
    kind: run
  stdout: "6\nfirst\n"

- name: root's pip installs for everyone, in front of a package of the image
  job:
    language: python
    user: root
    writable_root: true
    code: |
      import zipfile
      with zipfile.ZipFile("requests-99-py3-none-any.whl", "w") as wheel:
          wheel.writestr("requests.py", "")
          wheel.writestr("requests-99.dist-info/METADATA", "Metadata-Version: 2.1\nName: requests\nVersion: 99\n")
          wheel.writestr("requests-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
          wheel.writestr("requests-99.dist-info/RECORD", "")
    command: python main.py && pip install -q *.whl && runuser -u sandpit -- python -c 'import requests; print(requests.__file__)'
  stdout: "/usr/local/lib/python3.13/dist-packages/requests.py\n"

- name: root's npm installs for everyone
  job:
    language: node
    user: root
    writable_root: true
    files:
      - {path: six/package.json, content: '{"name": "six", "version": "1.0.0", "bin": "index.js"}'}
      - {path: six/index.js, content: "#!/usr/bin/env node\nmodule.exports = 6"}
    command: npm install -g --install-links ./six >/dev/null && rm -r six && command -v six && runuser -u sandpit -- node -p 'require("six")'
  stdout: "/usr/local/bin/six\n6\n"
