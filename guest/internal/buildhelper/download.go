package buildhelper

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/buildtask"
)

// maxExplanation is how much of a refusal is quoted. The gateway's says how to allow the host.
const maxExplanation = 1 << 10

func download(d buildtask.Download) error {
	// A server may label a .tar.gz as encoded with gzip, and its checksum is of those bytes.
	client := http.Client{Transport: &http.Transport{DisableCompression: true}}
	response, err := client.Get(d.URL)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		said, _ := io.ReadAll(io.LimitReader(response.Body, maxExplanation))
		return fmt.Errorf("%s answered %s: %q", response.Request.URL.Host, response.Status, strings.TrimSpace(string(said)))
	}
	if err := os.MkdirAll(path.Dir(d.Path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(d.Path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	sum := sha256.New()
	_, err = io.Copy(io.MultiWriter(file, sum), response.Body)
	modified, unknown := http.ParseTime(response.Header.Get("Last-Modified"))
	if unknown != nil {
		modified = time.Unix(0, 0)
	}
	if err := errors.Join(err, file.Close(), os.Chtimes(d.Path, modified, modified)); err != nil {
		return err
	}
	_, err = fmt.Printf("%x", sum.Sum(nil))
	return err
}
