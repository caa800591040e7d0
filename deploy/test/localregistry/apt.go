package localregistry

import (
	"crypto/sha256"
	"fmt"
)

// APTPath is a flat repository, with no signature: `deb [trusted=yes] URL/apt/ ./`.
const APTPath = "/apt/"

// SetDeb makes a Debian package the repository's only one. Its files lie in folders that exist, and the script runs once they are in place.
func (r *Registry) SetDeb(p Package, postinst string) {
	control := fmt.Sprintf("Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: Nobody <nobody@example.com>\nDescription: A test\n", p.Name, p.Version)
	deb := []byte("!<arch>\n")
	for _, member := range []struct {
		name    string
		content []byte
	}{
		{"debian-binary", []byte("2.0\n")},
		{"control.tar.gz", tarball("./", map[string]string{"control": control, "postinst": "#!/bin/sh\nset -e\n" + postinst + "\n"})},
		{"data.tar.gz", tarball("./", p.Files)},
	} {
		deb = append(fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8d%-10d`\n", member.name, 0, 0, 0, 100644, len(member.content)), member.content...)
		if len(deb)%2 == 1 {
			deb = append(deb, '\n')
		}
	}
	index := fmt.Sprintf("%sFilename: %s.deb\nSize: %d\nSHA256: %x\n", control, p.Name, len(deb), sha256.Sum256(deb))
	r.addArchive(APTPath+p.Name+".deb", deb)
	r.addArchive(APTPath+"./Packages", []byte(index))
}
