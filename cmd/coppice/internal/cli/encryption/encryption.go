// Package encryption holds the commands for an organisation's own encryption key.
package encryption

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `encryption`.
func Command() *cobra.Command {
	return command.Parent("encryption", "Keep the organisation's stored data under its own key",
		setCommand(),
		encryptionAction("show", "Say which key is in use, and how it stands", func(ctx context.Context, c *client.Client) (withEncryption, error) {
			return command.Call(ctx, "asking", c.Encryption.GetEncryption, &coppicev1.GetEncryptionRequest{})
		}),
		encryptionAction("rotate", "Move to the key's newest version, after rotating it in its key service", func(ctx context.Context, c *client.Client) (withEncryption, error) {
			return command.Call(ctx, "rewrapping", c.Encryption.RotateEncryptionKey, &coppicev1.RotateEncryptionKeyRequest{})
		}),
		encryptionAction("unset", "Go back to the deployment's vault", func(ctx context.Context, c *client.Client) (withEncryption, error) {
			return command.Call(ctx, "rewrapping", c.Encryption.UnsetEncryptionKey, &coppicev1.UnsetEncryptionKeyRequest{})
		}))
}

type withEncryption interface{ GetEncryption() *coppicev1.Encryption }

// encryptionAction is a command that shows the status after its call.
func encryptionAction(name, short string, do func(context.Context, *client.Client) (withEncryption, error)) *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: name, Short: short, Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			response, err := do(ctx, c)
			if err != nil {
				return err
			}
			return out.ShowTable(response.GetEncryption(), encryptionRows(response.GetEncryption()))
		}),
	})
}

func encryptionRows(e *coppicev1.Encryption) (rows [][]string) {
	add := func(wanted bool, name, value string) {
		if wanted {
			rows = append(rows, []string{name, value})
		}
	}
	transit, kms := e.GetKey().GetTransit(), e.GetKey().GetKms()
	add(true, "State", output.Word(e.GetState()))
	add(e.GetStateReason() != "", "Reason", e.GetStateReason())
	add(e.GetStateReason() != "", "Since", output.Time(e.GetStateTime()))
	add(e.GetKey() == nil, "Key", "the deployment's")
	add(transit != nil, "Key", transit.GetMount()+"/keys/"+transit.GetName())
	add(transit != nil, "Vault", strings.TrimSpace(transit.GetAddress()+" "+transit.GetNamespace()))
	add(kms != nil, "Key", kms.GetArn())
	add(kms.GetEndpoint() != "", "Endpoint", kms.GetEndpoint())
	add(e.GetChangeTime() != nil, "Changed", output.Time(e.GetChangeTime()))
	add(e.GetRewrapping(), "Rewrapping", "not finished, so the key from before is still needed")
	add(e.GetCheckTime() != nil, "Last worked", output.Time(e.GetCheckTime()))
	add(e.GetKey() != nil, "Revocation", "takes at most "+e.GetRevocationTime().AsDuration().String())
	add(e.GetForgetTime() != nil, "Key forgotten", output.Deadline(e.GetForgetTime()))
	add(e.GetForgetTime() != nil, "Nodes to clear", fmt.Sprint(e.GetUnclearedNodes()))
	return rows
}

func setCommand() *cobra.Command {
	var flags keyFlags
	cmd := encryptionAction("set", "Move to a key in Vault Transit or AWS KMS, or replace its credentials", func(ctx context.Context, c *client.Client) (withEncryption, error) {
		key, err := flags.key(ctx, c)
		if err != nil {
			return nil, err
		}
		credentials, err := flags.credentials(ctx, key)
		if err != nil {
			return nil, err
		}
		return command.Call(ctx, "trying the key", c.Encryption.SetEncryptionKey, &coppicev1.SetEncryptionKeyRequest{Key: key, Credentials: credentials})
	})
	cmd.Long = cmd.Short + ".\n\n" +
		"The credentials come on standard input: a token for Vault, and for KMS JSON with\n" +
		"AccessKeyId, SecretAccessKey and perhaps SessionToken. With no key named, they replace\n" +
		"those of the key in use."
	cmd.Example = "  coppice encryption set --vault https://vault.example.com:8200 --key coppice < token\n" +
		"  coppice encryption set --kms arn:aws:kms:eu-west-1:111122223333:alias/coppice < access-key.json"
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		// The usual error would quote the argument, which may be the token.
		if len(args) > 0 {
			return command.UsageError(cmd, errors.New("give no arguments: the credentials come on standard input"))
		}
		return nil
	}
	set := cmd.Flags()
	set.StringVar(&flags.transit.Address, "vault", "", "the `URL` of a Vault")
	set.StringVar(&flags.transit.Name, "key", "", "the `NAME` of the key in its Transit engine")
	set.StringVar(&flags.transit.Mount, "mount", "", "the `PATH` of that engine (default transit)")
	set.StringVar(&flags.transit.Namespace, "namespace", "", "Vault's namespace")
	set.StringVar(&flags.kms.Arn, "kms", "", "the `ARN` of a key or alias in AWS KMS")
	set.StringVar(&flags.kms.Endpoint, "endpoint", "", "a `URL` to use in place of AWS's own")
	set.StringVar(&flags.caFile, "ca-file", "", "a `FILE` of PEM certificates to trust for the key service")
	set.StringVar(&flags.credentialsFile, "credentials-file", "", "read the credentials from a `FILE`")
	cmd.MarkFlagsRequiredTogether("vault", "key")
	cmd.MarkFlagsMutuallyExclusive("vault", "kms")
	return cmd
}

type keyFlags struct {
	transit                 coppicev1.TransitKey
	kms                     coppicev1.KmsKey
	caFile, credentialsFile string
}

func (f *keyFlags) key(ctx context.Context, c *client.Client) (*coppicev1.EncryptionKey, error) {
	key := &coppicev1.EncryptionKey{}
	switch {
	case f.transit.GetAddress() == "" && f.transit.GetMount()+f.transit.GetNamespace() != "":
		return nil, errors.New("--mount and --namespace go with --vault")
	case f.kms.GetArn() == "" && f.kms.GetEndpoint() != "":
		return nil, errors.New("--endpoint goes with --kms")
	case f.transit.GetAddress() != "":
		key.Service = &coppicev1.EncryptionKey_Transit{Transit: &f.transit}
	case f.kms.GetArn() != "":
		key.Service = &coppicev1.EncryptionKey_Kms{Kms: &f.kms}
	default:
		present, err := command.Call(ctx, "asking", c.Encryption.GetEncryption, &coppicev1.GetEncryptionRequest{})
		if key = present.GetEncryption().GetKey(); key == nil {
			return nil, cmp.Or(err, errors.New("name a key, with --vault and --key or with --kms"))
		}
	}
	if f.caFile == "" {
		return key, nil
	}
	var err error
	key.CaPem, err = input.ReadShortText(f.caFile)
	return key, err
}

func (f *keyFlags) credentials(ctx context.Context, key *coppicev1.EncryptionKey) (_ *coppicev1.EncryptionCredentials, err error) {
	var text string
	if f.credentialsFile != "" {
		text, err = input.ReadShortText(f.credentialsFile)
	} else {
		var typed []byte
		typed, err = input.ReadSecret(ctx, "Credentials")
		text = strings.TrimSpace(string(typed))
	}
	if err != nil {
		return nil, err
	}
	if key.GetTransit() != nil {
		if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return nil, errors.New("the credentials must be one Vault token and nothing else")
		}
		return &coppicev1.EncryptionCredentials{Token: text}, nil
	}
	// AWS's tools print an access key by itself, or within one of two objects.
	type accessKey struct{ AccessKeyID, SecretAccessKey, SessionToken string }
	var printed struct {
		accessKey
		AccessKey, Credentials accessKey
	}
	err = json.Unmarshal([]byte(text), &printed)
	found := cmp.Or(printed.accessKey, printed.AccessKey, printed.Credentials)
	if err != nil || found.AccessKeyID == "" {
		return nil, errors.New(`the credentials must be JSON, such as {"AccessKeyId": "...", "SecretAccessKey": "..."}`)
	}
	return &coppicev1.EncryptionCredentials{AccessKeyId: found.AccessKeyID, SecretAccessKey: found.SecretAccessKey, SessionToken: found.SessionToken}, nil
}
