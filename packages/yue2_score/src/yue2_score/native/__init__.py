"""The dialect of ABC that YuE2 and SheetSage2 read and write."""
