# Jobs that change a default image, as a template does. The form is that of toolchains.yaml.

- name: apt installs through the proxy, and git works in another user's folder
  job:
    language: bash
    user: root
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
      printf 'Types: deb\nURIs: http://127.0.0.1:1\nSuites: ./\nTrusted: yes\n' >/etc/apt/sources.list.d/debian.sources
      apt-get -qq update && apt-get -qq install six >/dev/null
      git init -q /srv && git -C /srv commit -q --allow-empty -m first
      runuser -u sandpit -- sh -c 'six; git -C /srv log --format=%s'
    kind: run
  stdout: "6\nfirst\n"
