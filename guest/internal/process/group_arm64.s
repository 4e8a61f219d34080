#include "textflag.h"

#define SYS_exit 93
#define SYS_setpgid 154
#define SYS_clone 220
// CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_VFORK, and no signal at its exit.
#define FLAGS 0x4700

TEXT ·forkGroupLeader(SB), NOSPLIT, $0-8
	MOVD $FLAGS, R0
	MOVD ZR, R1
	MOVD $SYS_clone, R8
	SVC
	CBZ  R0, child
	MOVD R0, ret+0(FP)
	RET

child:
	MOVD $SYS_setpgid, R8
	SVC
	MOVD $SYS_exit, R8
	SVC
	B    child
