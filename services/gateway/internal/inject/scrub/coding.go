package scrub

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
)

const (
	// maxCodings is how many compressions may be nested.
	maxCodings = 2
	// maxZstdWindow is the most that RFC 9659 lets HTTP use.
	maxZstdWindow = 8 << 20
)

type decoder func(io.Reader) (io.Reader, error)

func gunzip(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }

var decoders = map[string]decoder{
	"gzip":    gunzip,
	"x-gzip":  gunzip,
	"deflate": func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) },
	"br":      func(r io.Reader) (io.Reader, error) { return brotli.NewReader(r), nil },
	"zstd": func(r io.Reader) (io.Reader, error) {
		// Without concurrency it starts no goroutine, and needs no closing.
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	},
}

// lazyReader starts decoding at the first Read, so that the headers can be sent before the body arrives.
func (d decoder) lazyReader(from io.Reader) io.Reader {
	open := sync.OnceValues(func() (io.Reader, error) { return d(from) })
	return readerFunc(func(p []byte) (int, error) {
		r, err := open()
		if err != nil {
			return 0, err
		}
		return r.Read(p)
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// codings lists the compressions that some headers name.
func codings(header http.Header, names ...string) []string {
	var all []string
	for _, name := range names {
		for _, value := range header[name] {
			for coding := range strings.SplitSeq(value, ",") {
				if coding = strings.ToLower(strings.TrimSpace(coding)); coding != "" && coding != "identity" {
					all = append(all, coding)
				}
			}
		}
	}
	return all
}

// Decompress undoes a request's Content-Encoding. It returns nil if there is none.
func Decompress(header http.Header, body io.Reader) (io.Reader, error) {
	// S3 clients use aws-chunked to frame uploads. It is not a compression.
	applied := slices.DeleteFunc(codings(header, "Content-Encoding"), func(coding string) bool { return coding == "aws-chunked" })
	switch {
	case len(applied) == 0:
		return nil, nil
	case len(applied) > 1 || decoders[applied[0]] == nil:
		return nil, errors.New("its Content-Encoding is not one of gzip, deflate, br and zstd")
	}
	return decoders[applied[0]].lazyReader(body), nil
}

// acceptOnlyKnown keeps a header from offering a compression that can't be undone.
func acceptOnlyKnown(header http.Header, name string) {
	if header[name] == nil {
		return
	}
	var known []string
	for _, offer := range codings(header, name) {
		if coding, _, _ := strings.Cut(offer, ";"); decoders[strings.TrimSpace(coding)] != nil {
			known = append(known, offer)
		}
	}
	if known == nil {
		known = []string{"identity"}
	}
	header.Set(name, strings.Join(known, ","))
}
