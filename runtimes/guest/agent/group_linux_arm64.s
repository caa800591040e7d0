#include "textflag.h"

// func createGroup() int
TEXT ·createGroup(SB), NOSPLIT|NOFRAME, $0-8
	MOVD $0x4111, R0 // CLONE_VM | CLONE_VFORK | SIGCHLD
	MOVD $0, R1
	MOVD $220, R8 // clone
	SVC
	CBZ R0, child
	MOVD R0, ret+0(FP)
	RET

child:
	MOVD $154, R8 // setpgid(0, 0)
	SVC
	MOVD $93, R8 // exit
	SVC
	B child
