//go:build linux

package disk

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// The layout is the same in every group: a bitmap of blocks, one of inodes, the inodes, and then data.
// In the first, the superblock and the groups' descriptors come before those, and the root folder follows.
const (
	blockBytes      = 4096
	groupBlocks     = 8 * blockBytes
	groupMB         = groupBlocks * blockBytes >> 20
	inodeBytes      = 256
	groupInodes     = 64 * groupMB
	groupOverhead   = 2 + groupInodes*inodeBytes/blockBytes
	descriptorBytes = 32

	rootInode      = 2
	reservedInodes = 10
	// extraInodeBytes have the times' nanoseconds.
	extraInodeBytes = 32
)

// record is a structure of the format, which the kernel's Documentation/filesystems/ext4 describes. The names in comments are from there.
type record []byte

func (r record) put16(offset, value int) { binary.LittleEndian.PutUint16(r[offset:], uint16(value)) }
func (r record) put32(offset, value int) { binary.LittleEndian.PutUint32(r[offset:], uint32(value)) }

// format writes an empty ext4 with no journal and at least two groups into a file of zeros. It leaves nearly all for the kernel to set up on first use.
//
// The spawner has no mke2fs. hcsshim's writer leaves no free room, and growing a small file system needs CAP_SYS_RESOURCE.
func format(file io.WriterAt, groups int) (err error) {
	write := func(block int, content []byte) {
		_, failure := file.WriteAt(content, int64(block)*blockBytes)
		err = errors.Join(err, failure)
	}
	const inodesUnset, blocksUnset, inodesZeroed = 1, 2, 4
	uuid := make([]byte, 16)
	_, _ = rand.Read(uuid)
	descriptors := make(record, groups*descriptorBytes)
	head := 1 + (len(descriptors)+blockBytes-1)/blockBytes
	for group := range groups {
		start, usedBlocks, usedInodes, flags := group*groupBlocks, groupOverhead, 0, inodesUnset|blocksUnset|inodesZeroed
		descriptor := descriptors[group*descriptorBytes:][:descriptorBytes]
		switch group {
		case 0:
			start, usedBlocks, usedInodes, flags = head, head+groupOverhead+1, reservedInodes, inodesZeroed
			descriptor.put16(0x10, 1) // bg_used_dirs_count
		case groups - 1:
			flags &^= blocksUnset // The format demands that of the last.
		}
		if flags&blocksUnset == 0 {
			write(start, bitmap(usedBlocks, groupBlocks))
		}
		descriptor.put32(0x00, start)                  // bg_block_bitmap
		descriptor.put32(0x04, start+1)                // bg_inode_bitmap
		descriptor.put32(0x08, start+2)                // bg_inode_table
		descriptor.put16(0x0c, groupBlocks-usedBlocks) // bg_free_blocks_count
		descriptor.put16(0x0e, groupInodes-usedInodes) // bg_free_inodes_count
		descriptor.put16(0x12, flags)                  // bg_flags
		descriptor.put16(0x1c, groupInodes-usedInodes) // bg_itable_unused
		descriptor.put16(0x1e, crc16(slices.Concat(uuid, binary.LittleEndian.AppendUint32(nil, uint32(group)), descriptor[:0x1e])))
	}
	inodes, entries := rootFolder(head + groupOverhead)
	write(0, firstBlock(groups, groups*(groupBlocks-groupOverhead)-head-1, uuid))
	write(1, descriptors)
	write(head+1, bitmap(reservedInodes, groupInodes))
	write(head+2, inodes)
	write(head+groupOverhead, entries)
	return err
}

// firstBlock holds the superblock.
func firstBlock(groups, freeBlocks int, uuid []byte) []byte {
	const (
		extAttr, dirIndex, sparseSuper2                                 = 0x8, 0x20, 0x200
		fileType, extents                                               = 0x2, 0x40
		sparseSuper, largeFile, hugeFile, gdtCsum, dirNlink, extraIsize = 0x1, 0x2, 0x8, 0x10, 0x20, 0x40
	)
	block := make(record, blockBytes)
	super := block[1024:]
	super.put32(0x00, groups*groupInodes)                // s_inodes_count
	super.put32(0x04, groups*groupBlocks)                // s_blocks_count
	super.put32(0x0c, freeBlocks)                        // s_free_blocks_count
	super.put32(0x10, groups*groupInodes-reservedInodes) // s_free_inodes_count
	super.put32(0x18, 2)                                 // s_log_block_size
	super.put32(0x1c, 2)                                 // s_log_cluster_size
	super.put32(0x20, groupBlocks)                       // s_blocks_per_group
	super.put32(0x24, groupBlocks)                       // s_clusters_per_group
	super.put32(0x28, groupInodes)                       // s_inodes_per_group
	super.put16(0x36, -1)                                // s_max_mnt_count: none
	super.put16(0x38, unix.EXT4_SUPER_MAGIC)             // s_magic
	super.put16(0x3a, 1)                                 // s_state: clean
	super.put16(0x3c, 2)                                 // s_errors: go read-only
	super.put32(0x4c, 1)                                 // s_rev_level
	super.put32(0x54, reservedInodes+1)                  // s_first_ino
	super.put16(0x58, inodeBytes)                        // s_inode_size
	super.put32(0x5c, extAttr|dirIndex|sparseSuper2)     // s_feature_compat: the last means no copies of the superblock
	super.put32(0x60, fileType|extents)                  // s_feature_incompat
	super.put32(0x64, sparseSuper|largeFile|hugeFile|gdtCsum|dirNlink|extraIsize)
	copy(super[0x68:], uuid)
	_, _ = rand.Read(super[0xec:0xfc])  // s_hash_seed
	super[0xfc] = 1                     // s_def_hash_version: half MD4
	super.put32(0x100, 0x4|0x8)         // s_default_mount_opts: user_xattr and acl
	super.put16(0x15c, extraInodeBytes) // s_min_extra_isize
	super.put16(0x15e, extraInodeBytes) // s_want_extra_isize
	super.put32(0x160, 1)               // s_flags: signed hashes
	return block
}

// rootFolder gives the first block of inodes, and the block with the root's entries.
func rootFolder(entriesBlock int) (inodes, entries record) {
	inodes, entries = make(record, blockBytes), make(record, blockBytes)
	root := inodes[(rootInode-1)*inodeBytes:]
	root.put16(0x00, unix.S_IFDIR|0o755)     // i_mode
	root.put32(0x04, blockBytes)             // i_size
	root.put32(0x10, int(time.Now().Unix())) // i_mtime
	root.put16(0x1a, 2)                      // i_links_count
	root.put32(0x1c, blockBytes/512)         // i_blocks
	root.put32(0x28, entriesBlock)           // i_block
	root.put16(0x80, extraInodeBytes)        // i_extra_isize

	const second, folderType = 12, 2
	for name, entry := range map[string]record{".": entries[:second], "..": entries[second:]} {
		entry.put32(0, rootInode)
		entry.put16(4, len(entry))
		entry[6], entry[7] = byte(len(name)), folderType
		copy(entry[8:], name)
	}
	return inodes, entries
}

// bitmap marks the first items as used, and the padding after the last.
func bitmap(used, total int) []byte {
	block := make([]byte, blockBytes)
	for bit := range 8 * blockBytes {
		if bit < used || bit >= total {
			block[bit/8] |= 1 << (bit % 8)
		}
	}
	return block
}

// crc16 is CRC-16/MODBUS.
func crc16(data []byte) int {
	sum := 0xffff
	for _, b := range data {
		sum ^= int(b)
		for range 8 {
			sum = sum>>1 ^ sum&1*0xa001
		}
	}
	return sum
}
