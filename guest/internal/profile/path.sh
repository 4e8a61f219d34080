# shellcheck shell=sh
# Written by Coppice at each boot. Puts the session's PATH where /etc/profile has put its default.
if [ -n "${COPPICE_PATH-}" ]; then
	_root=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
	_user=/usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games
	case $PATH in
	"$_root" | "$_user") PATH=$COPPICE_PATH ;;
	*"$COPPICE_PATH"*) ;;
	*"$_root"*) PATH=${PATH%%"$_root"*}$COPPICE_PATH${PATH#*"$_root"} ;;
	*"$_user"*) PATH=${PATH%%"$_user"*}$COPPICE_PATH${PATH#*"$_user"} ;;
	*) PATH=$PATH:$COPPICE_PATH ;;
	esac
	unset _root _user
fi
