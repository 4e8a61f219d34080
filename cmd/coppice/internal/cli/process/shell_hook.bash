# shellcheck shell=bash disable=SC1090,SC1091,SC2016
# The start-up file of `coppice shell`. Before bash runs a line, it prints a mark
# and waits until the client has made an undo point. See shell.go.

exec 3<&-
__coppice_nonce=$COPPICE_HOOK_NONCE
unset ENV COPPICE_HOOK COPPICE_HOOK_START COPPICE_HOOK_NONCE

# Become the login shell that bash would have been without --posix.
set +o posix
shopt -u inherit_errexit 2>/dev/null
[[ $HISTFILE == ~/.sh_history ]] && HISTFILE=~/.bash_history
[[ -r /etc/profile ]] && . /etc/profile
for __coppice_file in ~/.bash_profile ~/.bash_login ~/.profile; do
	if [[ -r $__coppice_file ]]; then
		. "$__coppice_file"
		break
	fi
done

# New history stays in memory. On the disk it would be a change for undo to take back.
if [[ ${HISTFILE-} ]]; then
	__coppice_file=/dev/shm/coppice-$UID
	command mkdir -m 700 "$__coppice_file" 2>/dev/null && command cp -- "$HISTFILE" "$__coppice_file/history" 2>/dev/null
	HISTFILE=$__coppice_file/history
	[[ -O $__coppice_file && ! -L $__coppice_file ]] || unset HISTFILE
fi
unset __coppice_file

# This runs in a subshell, once for each whole command that bash has read.
__coppice_mark() {
	set +eu
	trap exit URG
	local line tenths

	# fc passes over the running line if the history has it, and history does not.
	line=$(HISTTIMEFORMAT='' builtin history 1)
	local previous=
	[[ $__coppice_history ]] && previous=$(builtin fc -l -1)
	[[ $line =~ ^\ *([0-9]+)[*\ ]\ (.*) && $previous != "${BASH_REMATCH[1]}"[!0-9]* ]] && line=${BASH_REMATCH[2]:0:1024} || line=

	builtin printf '\e]7717;%s;%s\a' "$__coppice_nonce" "${line//[[:cntrl:]]/ }" >/dev/tty || return
	# Nothing is ever written to this pipe. Short waits cannot sleep through the signal.
	for ((tenths = 0; tenths < 200; tenths++)); do
		builtin read -rt 0.1
	done <> <(:)
	builtin printf 'coppice: no client answered, so this command cannot be undone by itself\n' >/dev/tty
}

# This runs at each prompt, since prompt themes and `. ~/.bashrc` set these anew.
__coppice_install() {
	[[ ${PS0-} == *__coppice_mark* ]] || PS0=${PS0-}'$({ __coppice_mark; } 2>/dev/null)'
	# A repeat that the history left out would look like a line that the user hid from it.
	HISTCONTROL=${HISTCONTROL-}
	HISTCONTROL=${HISTCONTROL//ignoreboth/ignorespace}
	HISTCONTROL=${HISTCONTROL//ignoredups/}
}
__coppice_install
# With no line before it, fc gives the running line after all.
__coppice_history=unknown
# From bash 5.1 on. Assigning to the plain variable replaces only element 0.
PROMPT_COMMAND[7717]='{ __coppice_install; __coppice_history=$(builtin history 1); } 2>/dev/null'
