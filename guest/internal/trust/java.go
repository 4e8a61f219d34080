package trust

import (
	"bytes"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/coppice/coppice/guest/internal/etc"
)

const (
	// javaStore is the system's store on Debian and Alpine, whose packages keep it up to date.
	javaStore = "/etc/ssl/certs/java/cacerts"
	// javaPassword is that of every JDK's store.
	javaPassword = "changeit"
)

// javaHomes are the usual places of JDKs.
var javaHomes = []string{"/usr/lib/jvm/*", "/usr/java/*", "/usr/local/*jdk*", "/opt/*", "/opt/java/*", "/opt/conda/lib/jvm"}

// addToJava adds a certificate to the stores of the JDKs that are installed. Others are pointed at
// javaStore by a variable. If that is missing, it becomes a link to the first JDK's store, so that
// what keytool adds there still counts.
func addToJava(certificate []byte, javaHome string) (err error) {
	stores := findJavaStores(append([]string{javaHome}, javaHomes...))
	if !exists(javaStore) {
		err = createJavaStore(stores)
	}
	for _, path := range append(stores, javaStore) {
		err = errors.Join(err, addToJavaStore(path, certificate))
	}
	return err
}

func findJavaStores(patterns []string) (stores []string) {
	for _, pattern := range patterns {
		homes, _ := filepath.Glob(pattern)
		for _, home := range homes {
			for _, path := range []string{home + "/lib/security/cacerts", home + "/jre/lib/security/cacerts"} {
				if exists(path) {
					stores = append(stores, path)
				}
			}
		}
	}
	return stores
}

func createJavaStore(others []string) error {
	if len(others) > 0 {
		_ = os.Remove(javaStore) // It may be a link to a JDK that has gone.
		return errors.Join(os.MkdirAll(filepath.Dir(javaStore), 0o755), os.Symlink(others[0], javaStore))
	}
	rest, err := etc.Read(bundle)
	if err != nil {
		return err
	}
	var roots [][]byte
	for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
		roots = append(roots, block.Bytes)
	}
	return writeJavaStore(javaStore, keystore.New(), roots)
}

func addToJavaStore(path string, certificate []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	content, err := etc.Read(path)
	if err != nil || bytes.Contains(content, certificate) {
		return err
	}
	store, added := keystore.New(), [][]byte{certificate}
	if notJKS := store.Load(bytes.NewReader(content), []byte(javaPassword)); notJKS != nil {
		// From version 18 the store is PKCS #12 without a password. Every version reads JKS.
		roots, err := pkcs12.DecodeTrustStore(content, "")
		if err != nil {
			return fmt.Errorf("read %s: %w", path, errors.Join(notJKS, err))
		}
		store = keystore.New()
		for _, root := range roots {
			added = append(added, root.Raw)
		}
	}
	return writeJavaStore(path, store, added)
}

func writeJavaStore(path string, store keystore.KeyStore, added [][]byte) error {
	for _, certificate := range added {
		entry := keystore.TrustedCertificateEntry{CreationTime: time.Now(), Certificate: keystore.Certificate{Type: "X.509", Content: certificate}}
		if err := store.SetTrustedCertificateEntry(fmt.Sprintf("%.8x", sha256.Sum256(certificate)), entry); err != nil {
			return err
		}
	}
	var content bytes.Buffer
	if err := store.Store(&content, []byte(javaPassword)); err != nil {
		return err
	}
	return etc.Replace(path, content.Bytes(), 0o644)
}
