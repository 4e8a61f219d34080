package scrub

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"sync"
)

// Numbers have at most 18 digits, so that sums of them fit an int64.
var (
	rangePattern        = regexp.MustCompile(`^bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))$`)
	contentRangePattern = regexp.MustCompile(`^bytes (\d{1,18})-(\d{1,18})/(\d{1,18})$`)
)

// window is the byte range that a guest asked for. A guest could read a secret in slices too short to
// recognise, so the host is asked for a margin on both sides, which is removed after masking.
type window struct {
	first, last int64
	suffix      bool // the final `last` bytes are meant
	margin      int64
}

// widen adds margins to a request for a single range. Any other Range header is removed: clients must be
// prepared to get the whole body.
func widen(req *http.Request, needles []*Needle) *window {
	match := rangePattern.FindStringSubmatch(req.Header.Get("Range"))
	if match == nil {
		req.Header.Del("Range")
		return nil
	}
	w := &window{first: number(match[1]), last: number(match[2] + match[3]), suffix: match[3] != ""}
	for _, needle := range needles {
		w.margin = max(w.margin, int64(needle.longest))
	}
	switch {
	case w.suffix:
		req.Header.Set("Range", fmt.Sprintf("bytes=-%d", w.last+w.margin))
	case match[2] == "":
		w.last = math.MaxInt64
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", max(0, w.first-w.margin)))
	default:
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", max(0, w.first-w.margin), w.last+w.margin))
	}
	req.Header.Set("Accept-Encoding", "identity") // A slice of compressed data can't be read.
	return w
}

func number(digits string) int64 {
	n, _ := strconv.ParseInt(digits, 10, 64) // The patterns let only "" fail, which is 0.
	return n
}

// narrow cuts a partial response, whose body is already masked, to the range that the guest asked for.
func (w *window) narrow(resp *http.Response, body io.Reader) (io.Reader, error) {
	match := contentRangePattern.FindStringSubmatch(resp.Header.Get("Content-Range"))
	if w == nil || match == nil {
		return nil, errors.New("it is a part that was not asked for with one plain Range")
	}
	start, end, size := number(match[1]), number(match[2]), number(match[3])
	first, last := w.first, min(w.last, size-1)
	if w.suffix {
		first, last = max(0, size-w.last), size-1
	}
	if first > last {
		resp.StatusCode, resp.Status = http.StatusRequestedRangeNotSatisfiable, "416 Range Not Satisfiable"
		resp.Header.Set("Content-Range", fmt.Sprintf("bytes */%d", size))
		setLength(resp, 0)
		return http.NoBody, nil
	}
	if end < size-1 {
		last = min(last, end-w.margin) // A host may send less than it was asked for.
	}
	if start > max(0, first-w.margin) || first > last {
		return nil, errors.New("it is another part than was asked for")
	}
	resp.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, size))
	setLength(resp, last-first+1)
	skip := sync.OnceValue(func() error {
		_, err := io.CopyN(io.Discard, body, first-start)
		return err
	})
	return io.LimitReader(readerFunc(func(p []byte) (int, error) {
		if err := skip(); err != nil {
			return 0, err
		}
		return body.Read(p)
	}), resp.ContentLength), nil
}
