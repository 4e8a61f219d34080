package builder

import (
	"archive/tar"
	"context"
	"io"
	"time"
)

// document is a here-document, as a Source.
type document struct{ name, text string }

func (d document) Match(context.Context, string) ([]string, error) { return []string{d.name}, nil }

func (d document) Describe(context.Context, string) (*tar.Header, error) { return d.header(), nil }

func (d document) header() *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: ".", Mode: 0o644, Size: int64(len(d.text)), ModTime: time.Now()}
}

func (d document) Pack(_ context.Context, w io.Writer, _ string, _ Filter) error {
	return writeArchive(w, func(out *tar.Writer) error {
		if err := out.WriteHeader(d.header()); err != nil {
			return err
		}
		_, err := io.WriteString(out, d.text)
		return err
	})
}

func (d document) Key(context.Context, string, Filter) (string, error) {
	return cacheKey("document", d.name, []byte(d.text)), nil
}
