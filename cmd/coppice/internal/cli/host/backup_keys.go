package host

import (
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"unicode/utf8"

	"filippo.io/age"
	"filippo.io/age/agessh"
	"github.com/spf13/pflag"
	"golang.org/x/crypto/ssh"
	"golang.org/x/term"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/internal/textfile"
)

const (
	minPassphrase = 12
	maxKeyFile    = 1 << 20
)

// encryptionFlags say how to encrypt a new backup. There is no default key, because a key that
// Coppice kept on the host would be lost with the host, and the backup with it.
type encryptionFlags struct {
	recipients, recipientFiles []string
	passphraseFile             string
	none                       bool
}

func (e *encryptionFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&e.recipients, "recipient", "r", nil, "encrypt to this age or SSH public `key`; repeatable")
	flags.StringArrayVarP(&e.recipientFiles, "recipients-file", "R", nil, "encrypt to the public keys in this `file`, one on each line; repeatable")
	flags.StringVar(&e.passphraseFile, "passphrase-file", "", "encrypt with the passphrase in this `file`")
	flags.BoolVar(&e.none, "no-encryption", false, "write the backup unencrypted, to pipe it through other encryption")
}

// resolve returns whom to encrypt to, which is nobody only with --no-encryption. Without any
// flag, it prompts for a passphrase.
func (e encryptionFlags) resolve(ctx context.Context) ([]age.Recipient, error) {
	switch keys, passphrase := len(e.recipients)+len(e.recipientFiles) > 0, e.passphraseFile != ""; {
	case keys && passphrase, e.none && (keys || passphrase):
		return nil, errors.New("choose one of public keys, --passphrase-file and --no-encryption")
	case e.none:
		return nil, nil
	case keys:
		return e.publicKeys()
	}
	passphrase, err := e.passphrase(ctx)
	if err != nil {
		return nil, err
	}
	if utf8.RuneCountInString(passphrase) < minPassphrase {
		return nil, fmt.Errorf("the passphrase must have at least %d characters", minPassphrase)
	}
	recipient, err := age.NewScryptRecipient(passphrase)
	return []age.Recipient{recipient}, err
}

func (e encryptionFlags) passphrase(ctx context.Context) (string, error) {
	if e.passphraseFile != "" {
		return readPassphrase(e.passphraseFile)
	}
	first, err := prompt(ctx, "Passphrase for the backup (keep it away from this host): ")
	if errors.Is(err, errNoTerminal) {
		return "", errors.New("a backup opens every session and secret, so it is encrypted: pass --recipient with an age or SSH public key, or --passphrase-file; " +
			"or pass --no-encryption to encrypt it yourself")
	} else if err != nil {
		return "", err
	}
	again, err := prompt(ctx, "The same again: ")
	if err == nil && again != first {
		err = errors.New("the passphrases differ")
	}
	return first, err
}

func (e encryptionFlags) publicKeys() (recipients []age.Recipient, _ error) {
	for _, key := range e.recipients {
		recipient, err := parseRecipient(strings.TrimSpace(key))
		if err != nil {
			return nil, fmt.Errorf("--recipient: %w", err)
		}
		recipients = append(recipients, recipient)
	}
	for _, path := range e.recipientFiles {
		text, err := readKeyFile(path)
		if err != nil {
			return nil, err
		}
		before := len(recipients)
		for i, line := range strings.Split(string(text), "\n") {
			if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
				continue
			}
			recipient, err := parseRecipient(line)
			if err != nil {
				return nil, fmt.Errorf("%s, line %d: %w", path, i+1, err)
			}
			recipients = append(recipients, recipient)
		}
		if len(recipients) == before {
			return nil, fmt.Errorf("%s has no public key", path)
		}
	}
	return recipients, nil
}

// parseRecipient does not quote an invalid key in its error, because it may be a private key.
func parseRecipient(key string) (recipient age.Recipient, err error) {
	switch {
	case strings.HasPrefix(key, "age1pq1"):
		recipient, err = age.ParseHybridRecipient(key)
	case strings.HasPrefix(key, "age1"):
		recipient, err = age.ParseX25519Recipient(key) //nolint:staticcheck // Not post-quantum, but it is the key that most operators have.
	default:
		recipient, err = agessh.ParseRecipient(key) //nolint:staticcheck // The same.
	}
	if err != nil {
		return nil, errors.New("not a public key: give one that begins with age1, ssh-ed25519 or ssh-rsa")
	}
	return recipient, nil
}

// decryptionFlags say how to decrypt a backup.
type decryptionFlags struct {
	identityFiles  []string
	passphraseFile string
}

func (d *decryptionFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&d.identityFiles, "identity", "i", nil, "decrypt with the age or SSH private key in this `file`; repeatable")
	flags.StringVar(&d.passphraseFile, "passphrase-file", "", "decrypt with the passphrase in this `file`")
}

// identities returns the keys to try: a passphrase if the backup has one, and otherwise the
// private keys.
func (d decryptionFlags) identities(ctx context.Context, passphrase bool) (identities []age.Identity, _ error) {
	if passphrase {
		text, err := d.passphrase(ctx)
		if err != nil {
			return nil, err
		}
		identity, err := age.NewScryptIdentity(text)
		return []age.Identity{identity}, err
	}
	if len(d.identityFiles) == 0 {
		return nil, errors.New("the backup is encrypted to a public key: pass --identity with the file of its private key")
	}
	for _, path := range d.identityFiles {
		text, err := readKeyFile(path)
		if err != nil {
			return nil, err
		}
		found, err := parseIdentities(ctx, path, text)
		if err != nil {
			return nil, fmt.Errorf("%s cannot be read as an age or SSH private key: %w", path, err)
		}
		identities = append(identities, found...)
	}
	return identities, nil
}

func (d decryptionFlags) passphrase(ctx context.Context) (string, error) {
	if d.passphraseFile != "" {
		return readPassphrase(d.passphraseFile)
	}
	text, err := prompt(ctx, "Passphrase of the backup: ")
	if errors.Is(err, errNoTerminal) {
		err = errors.New("the backup is encrypted with a passphrase: pass --passphrase-file, or run this on a terminal")
	}
	return text, err
}

func parseIdentities(ctx context.Context, path string, text []byte) ([]age.Identity, error) {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("-----BEGIN")) {
		return age.ParseIdentities(bytes.NewReader(text))
	}
	identity, err := agessh.ParseIdentity(text)
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		identity, err = unlock(ctx, path, text)
	}
	return []age.Identity{identity}, err
}

func unlock(ctx context.Context, path string, text []byte) (age.Identity, error) {
	passphrase, err := prompt(ctx, "Passphrase of "+path+": ")
	if err != nil {
		return nil, err
	}
	key, err := ssh.ParseRawPrivateKeyWithPassphrase(text, []byte(passphrase))
	if err != nil {
		return nil, err
	}
	block, err := ssh.MarshalPrivateKey(key, "")
	if err != nil {
		return nil, err
	}
	return agessh.ParseIdentity(pem.EncodeToMemory(block))
}

// readPassphrase returns the first line of a file.
func readPassphrase(path string) (string, error) {
	text, err := readKeyFile(path)
	line, _, _ := strings.Cut(string(text), "\n")
	if err == nil && line == "" {
		err = fmt.Errorf("%s has no passphrase on its first line", path)
	}
	return line, err
}

func readKeyFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	saved, err := io.ReadAll(io.LimitReader(file, maxKeyFile+1))
	if len(saved) > maxKeyFile {
		return nil, fmt.Errorf("%s is over 1 MiB, which is too large for keys or a passphrase", path)
	}
	return textfile.Decode(saved), err
}

var errNoTerminal = errors.New("there is no terminal to ask for its passphrase")

// prompt reads from the terminal itself, since standard input may carry the backup.
func prompt(ctx context.Context, question string) (string, error) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return "", errNoTerminal
	}
	name := "/dev/tty"
	if runtime.GOOS == "windows" {
		name = "CONIN$"
	}
	tty, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return "", errNoTerminal
	}
	defer tty.Close()
	line, err := input.ReadHidden(ctx, tty, question)
	return string(line), err
}
