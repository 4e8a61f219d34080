package envd

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/edge/internal/reply"
)

const metadataHeader = "X-Metadata-"

// unescapeName undoes the escaping that browsers and the SDKs apply to a form part's file name.
var unescapeName = strings.NewReplacer("%22", `"`, "%0D", "\r", "%0A", "\n")

func (s *Server) download(w http.ResponseWriter, r *http.Request) {
	c, name, begun := callOf(r.Context()), r.URL.Query().Get("path"), false
	// A guest's file must not run as a page in the edge's origin.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	err := s.api.Download(r.Context(), c.GetId(), c.resolve(name), writerFunc(func(data []byte) error {
		if !begun {
			w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}))
		}
		begun = true
		_, err := w.Write(data)
		return err
	}), c.fileOptions())
	if err != nil && begun {
		panic(http.ErrAbortHandler) // A partial file must not look complete.
	} else if err != nil {
		replyError(w, err)
	}
}

// uploadedFile describes an uploaded file.
type uploadedFile struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func (s *Server) upload(w http.ResponseWriter, r *http.Request) {
	options, metadata := callOf(r.Context()).fileOptions(), map[string]string{}
	options.Attributes = map[string]string{}
	for header := range r.Header {
		if key, ok := strings.CutPrefix(header, metadataHeader); ok {
			key = strings.ToLower(key)
			metadata[key], options.Attributes[metadataPrefix+key] = r.Header.Get(header), r.Header.Get(header)
		}
	}
	writer := &fileWriter{Server: s, ctx: r.Context(), options: options}
	err := eachFile(r, writer.add)
	if err == nil {
		err = writer.flush()
	}
	s.flushStreamed(r.Context(), callOf(r.Context()))
	if _, isStatus := status.FromError(err); !isStatus {
		err = status.Errorf(codes.InvalidArgument, "the upload cannot be read: %v", err)
	}
	if err != nil {
		replyError(w, err)
		return
	}
	files := []uploadedFile{}
	for _, name := range writer.written {
		files = append(files, uploadedFile{Name: path.Base(name), Path: name, Type: "file", Metadata: metadata})
	}
	reply.JSON(w, http.StatusOK, files)
}

// eachFile calls write with the request's body, or with each file of a form.
func eachFile(r *http.Request, write func(name string, content io.Reader) error) (err error) {
	name, body := r.URL.Query().Get("path"), io.Reader(r.Body)
	if r.Header.Get("Content-Encoding") == "gzip" {
		if body, err = gzip.NewReader(body); err != nil {
			return err
		}
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return write(name, body)
	}
	for form := multipart.NewReader(body, parameters["boundary"]); ; {
		part, err := form.NextPart()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		// Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if disposition["name"] == "file" {
			if err := write(cmp.Or(name, unescapeName.Replace(disposition["filename"])), part); err != nil {
				return err
			}
		}
	}
}
