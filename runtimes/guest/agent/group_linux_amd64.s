#include "textflag.h"

// func createGroup() int
TEXT ·createGroup(SB), NOSPLIT|NOFRAME, $0-8
	MOVQ $0x4111, DI // CLONE_VM | CLONE_VFORK | SIGCHLD
	XORQ SI, SI
	MOVQ $56, AX // clone
	SYSCALL
	TESTQ AX, AX
	JZ child
	MOVQ AX, ret+0(FP)
	RET

child:
	XORQ DI, DI
	MOVQ $109, AX // setpgid(0, 0)
	SYSCALL
	MOVQ $60, AX // exit(0)
	SYSCALL
	JMP child
