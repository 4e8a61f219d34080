#include "textflag.h"

#define SYS_clone 56
#define SYS_exit 60
#define SYS_setpgid 109
// CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_VFORK, and no signal at its exit.
#define FLAGS 0x4700

TEXT ·forkGroupLeader(SB), NOSPLIT, $0-8
	MOVQ $FLAGS, DI
	XORQ SI, SI
	MOVQ $SYS_clone, AX
	SYSCALL
	TESTQ AX, AX
	JZ   child
	MOVQ AX, ret+0(FP)
	RET

child:
	XORQ DI, DI
	MOVQ $SYS_setpgid, AX
	SYSCALL
	MOVQ $SYS_exit, AX
	SYSCALL
	JMP  child
