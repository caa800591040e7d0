#include "textflag.h"

// func cloneAndRun(flags uintptr, calls *call, count int, failed *failure) int
TEXT ·cloneAndRun(SB), NOSPLIT|NOFRAME, $0-40
	MOVQ flags+0(FP), DI
	MOVQ calls+8(FP), BX
	MOVQ count+16(FP), R12
	MOVQ failed+24(FP), R13
	XORQ SI, SI
	MOVQ $56, AX // clone
	SYSCALL
	TESTQ AX, AX
	JZ next
	MOVQ AX, ret+32(FP)
	RET

next:
	MOVQ 0(BX), AX
	MOVQ 8(BX), DI
	MOVQ 16(BX), SI
	MOVQ 24(BX), DX
	MOVQ 32(BX), R10
	MOVQ 40(BX), R8
	MOVQ 48(BX), R9
	SYSCALL
	TESTQ AX, AX
	JS failed
	ADDQ $56, BX
	DECQ R12
	JNZ next

failed:
	NEGQ AX
	MOVQ R12, 0(R13)
	MOVQ AX, 8(R13)

exit:
	MOVQ $1, DI
	MOVQ $60, AX // exit(1)
	SYSCALL
	JMP exit
