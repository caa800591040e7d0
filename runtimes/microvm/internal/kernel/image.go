package kernel

import (
	"bytes"
	"compress/gzip"
	"context"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Offsets in a bzImage's header, from the x86 boot protocol.
const (
	setupSectorsAt  = 0x1f1
	headerMagicAt   = 0x202
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	headerEnd       = 0x250
)

// writeELF writes the kernel uncompressed. Firecracker takes no other form, and QEMU boots it sooner.
func writeELF(ctx context.Context, path string, to io.Writer) error {
	image, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if image, err = decompress(ctx, payloadOf(image)); err != nil {
		return fmt.Errorf("unpack %s: %w", path, err)
	}
	if program, err := elf.NewFile(bytes.NewReader(image)); err != nil || program.Machine != elf.EM_X86_64 {
		return fmt.Errorf("%s is neither an x86-64 kernel (vmlinuz or vmlinux) nor a Debian package of one", path)
	}
	_, err = to.Write(image)
	return err
}

// payloadOf gives a bzImage's compressed kernel, and anything else as it is.
func payloadOf(image []byte) []byte {
	if len(image) < headerEnd || !bytes.HasPrefix(image[headerMagicAt:], []byte("HdrS")) {
		return image
	}
	start := (int(image[setupSectorsAt])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffsetAt:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLengthAt:]))
	const sizeField = 4
	if end > len(image) || end-start < sizeField {
		return image
	}
	if bytes.HasPrefix(image[start:], []byte(gzipMagic)) {
		return image[start:end]
	}
	return image[start : end-sizeField] // The size follows the stream; only in gzip is it a part of it.
}

const gzipMagic = "\x1f\x8b"

// decompress knows the formats that distributions use for kernels and modules. Other data stays as it is.
func decompress(ctx context.Context, data []byte) ([]byte, error) {
	packed := bytes.NewReader(data)
	switch {
	case bytes.HasPrefix(data, []byte(gzipMagic)):
		reader, err := gzip.NewReader(packed)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(reader)
	case bytes.HasPrefix(data, []byte("\x02\x21\x4c\x18")):
		return io.ReadAll(lz4.NewReader(packed))
	case bytes.HasPrefix(data, []byte("\x28\xb5\x2f\xfd")):
		reader, err := zstd.NewReader(packed)
		if err != nil {
			return nil, err
		}
		defer reader.Close()
		return io.ReadAll(reader)
	case bytes.HasPrefix(data, []byte("\xfd7zXZ\x00")):
		cmd := exec.CommandContext(ctx, "xz", "--decompress")
		cmd.Stdin = packed
		return run(cmd)
	default:
		return data, nil
	}
}
