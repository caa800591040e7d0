#include "textflag.h"

// func cloneAndRun(flags uintptr, calls *call, count int, failed *failure) int
TEXT ·cloneAndRun(SB), NOSPLIT|NOFRAME, $0-40
	MOVD flags+0(FP), R0
	MOVD calls+8(FP), R9
	MOVD count+16(FP), R10
	MOVD failed+24(FP), R11
	MOVD $0, R1
	MOVD $220, R8 // clone
	SVC
	CBZ R0, next
	MOVD R0, ret+32(FP)
	RET

next:
	MOVD 0(R9), R8
	MOVD 8(R9), R0
	MOVD 16(R9), R1
	MOVD 24(R9), R2
	MOVD 32(R9), R3
	MOVD 40(R9), R4
	MOVD 48(R9), R5
	SVC
	TBNZ $63, R0, failed
	ADD $56, R9
	SUB $1, R10
	CBNZ R10, next

failed:
	NEG R0, R0
	MOVD R10, 0(R11)
	MOVD R0, 8(R11)

exit:
	MOVD $1, R0
	MOVD $93, R8 // exit(1)
	SVC
	B exit
