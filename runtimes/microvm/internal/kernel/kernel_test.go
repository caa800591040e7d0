package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
)

// object is an ELF file whose only content is a module's facts.
func object(t *testing.T, facts string) []byte {
	const names, headerSize, sectionSize = "\x00.modinfo\x00", 64, 64
	const content = headerSize + 3*sectionSize
	header := elf.Header64{
		Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Machine: uint16(elf.EM_X86_64), Version: 1,
		Shoff: headerSize, Shentsize: sectionSize, Shnum: 3, Shstrndx: 1,
	}
	sections := []elf.Section64{
		{},
		{Type: uint32(elf.SHT_STRTAB), Off: content, Size: uint64(len(names))},
		{Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: content + uint64(len(names)), Size: uint64(len(facts))},
	}
	var file bytes.Buffer
	must.Succeed(t, binary.Write(&file, binary.LittleEndian, header), binary.Write(&file, binary.LittleEndian, sections))
	return append(file.Bytes(), names+facts...)
}

func xz(t *testing.T, data []byte) []byte {
	cmd := exec.Command("xz", "-0")
	cmd.Stdin = bytes.NewReader(data)
	packed, err := run(cmd)
	must.Succeed(t, err)
	return packed
}

func bzImage(payload []byte) []byte {
	image := make([]byte, 1024)
	image[setupSectorsAt] = 1
	copy(image[headerMagicAt:], "HdrS")
	binary.LittleEndian.PutUint32(image[payloadLengthAt:], uint32(len(payload)))
	return append(image, payload...)
}

func kernelFrom(t *testing.T, image []byte) ([]byte, error) {
	path, cache := filepath.Join(t.TempDir(), "vmlinuz"), filecache.Cache{Dir: t.TempDir()}
	must.Succeed(t, os.WriteFile(path, image, 0o600))
	item, _, err := Source{Path: path}.Files(t.Context(), cache, path, nil)
	must.Succeed(t, err)
	if path, err = cache.Path(t.Context(), item); err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

// Debian's own kernel, which the boot tests use, covers packages and lz4.
func TestAnOperatorsKernelIsUnpacked(t *testing.T) {
	want, size := object(t, "kernel"), []byte{1, 2, 3, 4}
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, zipErr := zipper.Write(want)
	encoder, err := zstd.NewWriter(nil)
	must.Succeed(t, zipErr, zipper.Close(), err)
	for format, image := range map[string][]byte{
		"plain": want, "gzip": bzImage(zipped.Bytes()),
		"zstd": bzImage(append(encoder.EncodeAll(want, nil), size...)), "xz": bzImage(append(xz(t, want), size...)),
	} {
		if got, err := kernelFrom(t, image); !bytes.Equal(got, want) {
			t.Errorf("%s: got %d bytes, %v", format, len(got), err)
		}
	}
}

func TestWhatIsNoKernelIsRefusedByName(t *testing.T) {
	for name, image := range map[string][]byte{
		"empty": nil, "text": []byte("hello"), "cut short": bzImage(make([]byte, 100))[:1050], "broken": bzImage([]byte(gzipMagic + "garbage")),
	} {
		if _, err := kernelFrom(t, image); err == nil || !strings.Contains(err.Error(), "vmlinuz") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestModulesComeAfterThoseTheyNeed(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string][]byte{
		"disk.ko.xz": xz(t, object(t, "license=GPL\x00depends=the-ring,bus\x00")), "port.ko": object(t, "depends=bus\x00"),
		"the_ring.ko": object(t, "depends=bus\x00"), "bus.ko": object(t, "depends=\x00"), "other.ko": nil,
	} {
		must.Succeed(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	modules, err := findModules(t.Context(), dir, []string{"built_in", "disk", "port"})
	var names []string
	for _, module := range modules {
		names = append(names, module.name)
	}
	if want := []string{"bus", "the_ring", "disk", "port"}; err != nil || !slices.Equal(names, want) {
		t.Errorf("got %v, %v; want %v", names, err, want)
	}
	if _, err := findModules(t.Context(), filepath.Join(dir, "missing"), nil); err == nil {
		t.Error("a missing folder passed for an empty one")
	}
}
