package tour

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	apiName   = "api.example.test"
	otherName = "other.example.test"
	diskFile  = "disk.ext4"
)

// api requires a token, and echoes it in its response.
func api(token string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer "+token {
			http.Error(w, "Who are you?", http.StatusUnauthorized)
			return
		}
		fmt.Fprintln(w, "Welcome. Your token is", token)
	}
}

func useSecret(t *tour) {
	args := []string{"secret", "set", "API_TOKEN", "--host", apiName}
	t.do("echo "+t.apiToken+" | coppice "+quote(args), func() error {
		cmd := t.stack.Command(t.ctx, args...)
		cmd.Stdin, cmd.Stderr = strings.NewReader(t.apiToken+"\n"), os.Stderr
		return cmd.Run()
	})
	t.coppice("update", "box", "--secret", "API_TOKEN")
	t.placeholder = t.sh("echo $API_TOKEN | tee token.txt")
	t.check(t.placeholder != "" && t.placeholder != t.apiToken, "The session has a placeholder.")
	t.check(t.sh("curl -sS https://"+apiName) == "Who are you?", "The API wants a token.")

	const call = `curl -sS -H "Authorization: Bearer $API_TOKEN" https://`
	t.check(t.sh(call+apiName+" | tee answer.txt") == "Welcome. Your token is "+strings.Repeat("*", len(t.apiToken)),
		"The gateway put the real token in, and took it out of the answer.")
	t.check(strings.HasPrefix(t.sh(call+otherName), "Denied by the Coppice gateway"), "Another host is refused.")
}

func searchSnapshot(t *tour) {
	dir := t.snapshotDir(t.coppice("snapshot", "--full", "box"))
	var withToken, withPlaceholder []string
	t.do("(search every byte of the snapshot's files)", func() error {
		return filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			found, err := search(path, t.apiToken, t.placeholder)
			if found[t.apiToken] {
				withToken = append(withToken, entry.Name())
			}
			if found[t.placeholder] {
				withPlaceholder = append(withPlaceholder, entry.Name())
			}
			return err
		})
	})
	t.check(slices.Contains(withPlaceholder, diskFile) && len(withPlaceholder) > 1,
		fmt.Sprintf("The search sees into disk and memory: the placeholder is in %s.", strings.Join(withPlaceholder, ", ")))
	t.check(len(withToken) == 0, "The token is in neither.")
}

// search tells which texts a file holds. It skips holes, which are most of a disk.
func search(path string, texts ...string) (map[string]bool, error) {
	const piece, overlap = 4 << 20, 4 << 10
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	found, buffer := map[string]bool{}, make([]byte, piece+overlap)
	for offset := int64(0); ; offset += piece {
		if offset, err = file.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return found, nil
		} else if err != nil {
			return nil, err
		}
		n, err := file.ReadAt(buffer, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		for _, text := range texts {
			found[text] = found[text] || bytes.Contains(buffer[:n], []byte(text))
		}
	}
}
