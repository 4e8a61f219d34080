package builder

import (
	"archive/tar"
	"cmp"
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

var checksumForm = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

// download is what a URL names, as a Source. A sandbox fetches it, so the requests go through the
// gateway. That sandbox is one of the built-in template, which has git and trusts the public authorities.
type download struct {
	b    *Builder
	name string
	// get saves it at a path, and returns its checksum.
	get func(ctx context.Context, in *Stage, path string) (string, error)
	// part is the directory of it that is wanted, if not all.
	part string
	// inputs are what else than the checksum decides its files.
	inputs []any
	// checksum is the expected one or its beginning, if any. Otherwise fetch sets it.
	checksum string
	// path is set once it has been fetched.
	path string
}

// newDownload describes a file, with an optional checksum.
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
	return &download{b: b, name: name, checksum: checksum, get: func(ctx context.Context, in *Stage, path string) (string, error) {
		sum, err := in.runTask(ctx, buildtask.Task{Download: &buildtask.Download{URL: address, Path: path}})
		return "sha256:" + sum, err
	}}, nil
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
	saved := "/downloads/" + rand.Text()
	sum, err := d.get(ctx, d.b.downloader, saved)
	if err != nil {
		return fmt.Errorf("download %q: %w", d.name, err)
	} else if !strings.HasPrefix(sum, d.checksum) {
		return fmt.Errorf("the checksum of %q is %s, and not %s", d.name, sum, d.checksum)
	}
	d.path, d.checksum = path.Join(saved, path.Join("/", d.part)), cmp.Or(d.checksum, sum)
	return nil
}

// Key fetches the files, unless a checksum says what they are.
func (d *download) Key(ctx context.Context, _ string, _ Filter) (_ string, err error) {
	if d.checksum == "" {
		err = d.fetch(ctx)
	}
	return cacheKey("download", d.name, d.part, d.inputs, d.checksum), err
}

func (d *download) Match(ctx context.Context, _ string) ([]string, error) {
	return []string{d.name}, d.fetch(ctx)
}

func (d *download) Describe(ctx context.Context, _ string) (*tar.Header, error) {
	return d.b.downloader.Describe(ctx, d.path)
}

func (d *download) Pack(ctx context.Context, w io.Writer, _ string, filter Filter) error {
	return d.b.downloader.Pack(ctx, w, d.path, filter)
}
