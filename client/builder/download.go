package builder

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/url"
	"path"
	"regexp"
	"strings"

	"github.com/coppice/coppice/internal/buildtask"
	"github.com/coppice/coppice/internal/templatename"
)

var (
	checksumForm = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
	// gitSource matches the addresses that BuildKit would clone.
	gitSource = regexp.MustCompile(`^(git://|ssh://|[\w.-]+@[\w.-]+:|https?://[^?#]*\.git([?#]|$))`)
)

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

// download is the file at a URL, as a Source. A sandbox fetches it, so the request goes through the
// gateway. That sandbox is one of the built-in template, which trusts the public authorities.
type download struct {
	b         *Builder
	url, name string
	// digest is the expected one until the file has been fetched to path.
	digest, path string
}

// newDownload takes an optional checksum.
func (b *Builder) newDownload(address, checksum string) (*download, error) {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, err
	}
	if checksum != "" && !checksumForm.MatchString(checksum) {
		return nil, fmt.Errorf("the checksum %q is not sha256: and 64 lower-case hexadecimal digits", checksum)
	}
	name := path.Base(path.Join("/", parsed.Path))
	if name == "/" {
		name = "__unnamed__"
	}
	return &download{b: b, name: name, url: address, digest: checksum}, nil
}

func (d *download) fetch(ctx context.Context) (err error) {
	if d.path != "" {
		return nil
	}
	if d.b.downloader == nil {
		if d.b.downloader, err = d.b.FromTemplate(ctx, templatename.Base); err != nil {
			return err
		}
	}
	if err := d.b.downloader.start(ctx); err != nil {
		return err
	}
	d.path = "/downloads/" + rand.Text()
	sum, err := d.b.downloader.runTask(ctx, buildtask.Task{Download: &buildtask.Download{URL: d.url, Path: d.path}})
	if err != nil {
		return fmt.Errorf("download %q, which --allow must permit: %w", d.name, err)
	}
	if sum = "sha256:" + sum; d.digest != "" && d.digest != sum {
		return fmt.Errorf("the checksum of %q is %s, and not %s", d.name, sum, d.digest)
	}
	d.digest = sum
	return nil
}

// Key fetches the file, unless a checksum says what it holds.
func (d *download) Key(ctx context.Context, _ string, _ Filter) (_ string, err error) {
	if d.digest == "" {
		err = d.fetch(ctx)
	}
	return cacheKey("download", d.name, d.digest), err
}

func (d *download) Match(ctx context.Context, _ string) ([]string, error) {
	return []string{d.name}, d.fetch(ctx)
}

func (d *download) Describe(ctx context.Context, _ string) (*tar.Header, error) {
	return d.b.downloader.Describe(ctx, d.path)
}

func (d *download) Pack(ctx context.Context, w io.Writer, _ string, _ Filter) error {
	return d.b.downloader.Pack(ctx, w, d.path, Filter{})
}
