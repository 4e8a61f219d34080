package builder

import (
	"context"
	"fmt"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// A build is for one architecture. If Spec names none, the first template that a stage begins with
// decides, or else the template "base".

func (b *Builder) platform() v1.Platform {
	return v1.Platform{OS: "linux", Architecture: b.Spec.GetArchitecture()}
}

// chooseArchitecture makes sure that the build has an architecture.
func (b *Builder) chooseArchitecture(ctx context.Context) error {
	if b.Spec.GetArchitecture() != "" {
		return nil
	}
	base, err := b.Client.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: templatename.Base})
	if err == nil {
		b.Spec.Architecture = arch.Of(base.GetTemplate().GetArchitecture())
	}
	return err
}

// usePlatform fails unless what is for a platform fits the build.
func (b *Builder) usePlatform(what, platform string) error {
	architecture, err := arch.Parse(platform)
	switch {
	case err != nil:
		return err
	case b.Spec.GetArchitecture() == "":
		b.Spec.Architecture = architecture
	case b.Spec.GetArchitecture() != architecture:
		return fmt.Errorf("%s is for linux/%s, and the build is for %s: choose one with --platform", what, architecture, b.platform())
	}
	return nil
}
