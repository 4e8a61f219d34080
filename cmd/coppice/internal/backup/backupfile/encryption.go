package backupfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"filippo.io/age"
	"filippo.io/age/armor"

	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

// ageIntro begins every age file that is not armored.
const ageIntro = "age-encryption.org/"

// Encrypt writes a backup in the age format, for any one of the recipients to open.
func Encrypt(to io.Writer, saved *backupv1.Backup, recipients ...age.Recipient) error {
	plain, err := age.Encrypt(to, recipients...)
	if err != nil {
		return fmt.Errorf("encrypt the backup: %w", err)
	}
	return errors.Join(Write(plain, saved), plain.Close())
}

// Open reads a backup, and reports whether it was encrypted. If so, it calls identities for
// the keys, and tells it whether the backup was encrypted with a passphrase.
func Open(from io.Reader, identities func(passphrase bool) ([]age.Identity, error)) (_ *backupv1.Backup, encrypted bool, _ error) {
	file := bufio.NewReader(from)
	if start, _ := file.Peek(len(armor.Header)); string(start) == armor.Header {
		file = bufio.NewReader(armor.NewReader(file))
	}
	start, _ := file.Peek(file.Size())
	if !bytes.HasPrefix(start, []byte(ageIntro)) {
		saved, err := Read(file)
		return saved, false, err
	}
	// A passphrase is always a file's only recipient, so it is on the second line.
	_, recipients, _ := bytes.Cut(start, []byte("\n"))
	passphrase := bytes.HasPrefix(recipients, []byte("-> scrypt "))
	keys, err := identities(passphrase)
	if err != nil {
		return nil, true, err
	}
	plain, err := age.Decrypt(file, keys...)
	switch _, noMatch := errors.AsType[*age.NoIdentityMatchError](err); {
	case noMatch && passphrase:
		return nil, true, errors.New("the passphrase does not open the backup")
	case noMatch:
		return nil, true, errors.New("the backup was encrypted to other keys than those given with --identity")
	case err != nil:
		return nil, true, fmt.Errorf("not a whole backup from `coppice backup create`: %w", err)
	}
	saved, err := Read(plain)
	return saved, true, err
}
